//! Rotary position embedding from a model's tables of cosines and sines.
//!
//! MLX's fused call takes each pair's period, not tables. The periods are derived at load, and are
//! used only if they reproduce every entry. Otherwise, as for scaled tables, the rows are gathered.

use std::f64::consts::TAU;

use crate::mlx::{Indices, fused};
use crate::ops::common::UP_TO_FLOAT32;
use crate::ops::prelude::*;

/// A table's angles are float32 products, so they are off by a few parts in this many.
const ANGLE_PRECISION: f64 = (1 << 22) as f64;

/// The last rows, which fix a frequency best.
const FITTED_ROWS: usize = 256;

pub enum Positions<'a> {
    /// Counting up from one position for all of the batch, or one for each entry.
    From(&'a [i64]),
    /// Counting up from the one element, which may be on the device.
    After(&'a Array),
    /// `[batch or 1, length]`.
    Each(&'a Array),
}

#[derive(Clone, Copy)]
pub struct Rotation {
    cosines: Operand<Array>,
    sines: Operand<Array>,
    /// Empty if the tables are not those of any periods.
    periods: Option<Operand<Array>>,
    interleaved: bool,
}

impl Rotation {
    /// The cosines are the input at `index`, and the sines the next.
    pub fn bind(node: &mut Binder, index: usize, interleaved: bool) -> Result<Self> {
        let tables = |node: &mut Binder| {
            anyhow::Ok([node.tensor(index, UP_TO_FLOAT32)?, node.tensor(index + 1, UP_TO_FLOAT32)?])
        };
        let [cosines, sines] = tables(node)?;
        let mut periods = None;
        if node.constant(index).and(node.constant(index + 1)).is_some() {
            let tables = tables(node)?;
            periods = Some(node.prepared_from(&tables, "rotary periods", |tables| {
                let periods = periods_of(&tables[0].read_back()?, &tables[1].read_back()?);
                Array::from_tensor(&Tensor::vector(DType::F32, periods.unwrap_or_default()))
            }));
        }
        Ok(Self { cosines, sines, periods, interleaved })
    }

    /// How many elements of each head the tables rotate.
    pub fn width(&self, frame: &Frame) -> Result<i64> {
        Ok(2 * frame[self.cosines].dim(-1)?)
    }

    /// Rotates the first `width` elements of each head in `[batch, heads, length, size]`. Without
    /// positions the tables have a row for each token.
    pub fn apply(&self, frame: &Frame, x: &Array, width: i64, positions: Option<Positions>) -> Result<Array> {
        let cosines = &frame[self.cosines];
        let sines = &frame[self.sines];
        let [batch, _, length, size] = x.dims()?;
        let fits = cosines.shape() == sines.shape()
            && width % 2 == 0
            && (0..=size.min(self.width(frame)?)).contains(&width);
        ensure!(fits, "the tables {cosines} and {sines} cannot rotate {width} elements in heads of {size}");
        if x.size() == 0 || width == 0 {
            return Ok(x.clone());
        }
        let Some(positions) = positions else { return x.rotate([cosines, sines], width, self.interleaved) };
        let [rows, _] = cosines.dims()?;
        let periods = frame.get(self.periods).filter(|periods| periods.size() > 0);
        let rope = |periods: &Array, first: &Array| {
            x.rope(&periods.slice_axis(0, Span::new(0, width / 2))?, self.interleaved, first)
        };
        let each = match positions {
            Positions::From(firsts) => {
                let outside = firsts.iter().find(|&&first| first < 0 || first > rows - length);
                ensure!(
                    outside.is_none(),
                    "{length} positions from {} on are not all among the tables' {rows}",
                    outside.unwrap_or(&0)
                );
                let firsts = if firsts.iter().all_equal() { &firsts[..1] } else { firsts };
                if let Some(periods) = periods {
                    return rope(periods, &Array::offsets(firsts)?);
                }
                if let &[first] = firsts {
                    let rows = |table: &Array| table.slice_axis(0, Span::new(first, length))?.unsqueeze(0);
                    return x.rotate([&rows(cosines)?, &rows(sines)?], width, self.interleaved);
                }
                let each = firsts.iter().flat_map(|&first| first..first + length);
                let each = Array::from_tensor(&Tensor::new(DType::I32, &[batch, length], each)?)?;
                Indices::checked(&each, rows, "index of a position")?
            }
            Positions::After(first) => {
                ensure!(
                    first.size() == 1,
                    "the positions {first} are neither one offset nor one for each token"
                );
                if first.is_on_host() {
                    return self.apply(frame, x, width, Some(Positions::From(&first.read_back()?.ints())));
                }
                let each = first.reshape(&[1, 1])?.add(Array::iota(length, first.dtype())?)?;
                return self.apply(frame, x, width, Some(Positions::Each(&each)));
            }
            Positions::Each(each) => {
                let [entries, count] = each.dims()?;
                ensure!(
                    [1, batch].contains(&entries) && count == length,
                    "the positions {each} do not fit {batch} sequences of {length}"
                );
                if each.is_on_host() {
                    let known = each.read_back()?.ints();
                    let sequences = known.chunks(length as usize);
                    if sequences
                        .clone()
                        .all(|sequence| sequence.is_sorted_by(|a, b| a.checked_add(1) == Some(*b)))
                    {
                        let firsts = sequences.map(|sequence| sequence[0]).collect_vec();
                        return self.apply(frame, x, width, Some(Positions::From(&firsts)));
                    }
                }
                let each = Indices::checked(each, rows, "index of a position")?;
                if length == 1
                    && let Some(periods) = periods
                {
                    return rope(periods, &each.array().reshape(&[entries])?.cast(DType::I32)?);
                }
                each
            }
        };
        x.rotate([&cosines.take_rows(&each)?, &sines.take_rows(&each)?], width, self.interleaved)
    }

    /// With three `positions` for each token, as `[3, batch, length]`, of which `axes` picks one for each
    /// pair. The rotated elements are multiplied by `scale`.
    pub fn apply_by_axis(
        &self,
        frame: &Frame,
        x: &Array,
        positions: &Array,
        axes: &Array,
        scale: f32,
    ) -> Result<Array> {
        let cosines = &frame[self.cosines];
        let sines = &frame[self.sines];
        ensure!(cosines.shape() == sines.shape(), "the tables {cosines} and {sines} differ in shape");
        let positions = Indices::checked(positions, cosines.dims::<2>()?[0], "index of a position")?;
        let pairs = axes.dim(0)?;
        let scale = Array::scalar(DType::F32, scale)?;
        let mixed = |table: &Array| {
            let rows = table.take_rows(&positions)?.slice_axis(3, Span::new(0, pairs))?;
            let of_axis = |axis| rows.slice_axis(0, Span::new(axis, 1))?.reshape(&rows.shape()[1..]);
            fused([&of_axis(0)?, &of_axis(1)?, &of_axis(2)?, axes, &scale], |x| {
                let in_space = x[1].keep_where(&x[3].equal(1)?, &x[2])?;
                x[0].keep_where(&x[3].equal(0)?, in_space)?.widen()?.mul(&x[4])
            })
        };
        x.rotate([&mixed(cosines)?, &mixed(sines)?], 2 * pairs, self.interleaved)
    }
}

/// For each column, the positions that turn it by one radian, if that gives all of both tables.
fn periods_of(cosines: &Tensor, sines: &Tensor) -> Option<Vec<f32>> {
    let &[rows @ (2..), columns] = cosines.shape() else { return None };
    if sines.shape() != cosines.shape() {
        return None;
    }
    let rounding = match cosines.dtype() {
        DType::F16 => half::f16::EPSILON.to_f64(),
        DType::BF16 => half::bf16::EPSILON.to_f64(),
        _ => 4.0 * f64::from(f32::EPSILON),
    };
    let rows = rows as usize;
    let columns = columns as usize;
    let cosines = cosines.floats();
    let sines = sines.floats();
    let period = |column: usize| {
        let entry = |row: usize| (sines[row * columns + column], cosines[row * columns + column]);
        // The row's angle, with as many whole turns as the frequency found so far implies.
        let angle = |row: usize, frequency: f64| {
            let within_turn = entry(row).0.atan2(entry(row).1);
            within_turn + ((row as f64 * frequency - within_turn) / TAU).round() * TAU
        };
        let rough = (0..=(rows - 1).ilog2())
            .fold(0.0, |frequency, power| angle(1 << power, frequency) / (1 << power) as f64);
        let fitted = rows.saturating_sub(FITTED_ROWS)..rows;
        let frequency =
            fitted.clone().map(|row| angle(row, rough)).sum::<f64>() / fitted.sum::<usize>() as f64;
        let period = (frequency as f32).recip().clamp(-1e30, 1e30);
        let matches = |row: usize| {
            let angle = row as f64 / f64::from(period);
            let (sine, cosine) = angle.sin_cos();
            let slack = rounding + angle.abs() / ANGLE_PRECISION;
            (sine - entry(row).0).abs() <= slack && (cosine - entry(row).1).abs() <= slack
        };
        (0..rows).all(matches).then_some(period)
    };
    (0..columns).map(period).collect()
}
