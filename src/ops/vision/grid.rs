//! Sampling images on a grid of coordinates that run from -1 to 1.

use crate::mlx::{Pixels, Taps};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("GridSample", 16.., grid_sample),
    op("GridSample", 1.., grid_sample).domain("com.microsoft"),
    op("AffineGrid", 20.., affine_grid),
];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

const MODES: &[(&str, Mode)] = &[
    ("linear", Mode::Linear),
    ("bilinear", Mode::Linear),
    ("nearest", Mode::Nearest),
    ("cubic", Mode::Cubic),
    ("bicubic", Mode::Cubic),
];

#[derive(Clone, Copy)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

const PADDINGS: &[(&str, Padding)] =
    &[("zeros", Padding::Zeros), ("border", Padding::Border), ("reflection", Padding::Reflection)];

/// Keys' cubic convolution kernel, with a coefficient of -0.75, for distances up to two.
fn cubic_weight(x: &Array) -> Result<Array> {
    let near = x.mul(1.25)?.sub(2.25)?.mul(x)?.mul(x)?.add(1)?;
    let far = x.mul(-0.75)?.add(3.75)?.mul(x)?.sub(6)?.mul(x)?.add(3)?;
    near.keep_where(&x.less(1)?, far)
}

/// The pixels around each of the coordinates `x`, with their weights.
pub fn linear_taps(x: &Array) -> Result<Taps> {
    let (at, distance) = neighbours(x, 1)?;
    Ok(Taps { at, weights: Some(distance.neg()?.add(1)?) })
}

/// The `radius` pixels on either side of `x`, along a new first axis, and how far they are.
fn neighbours(x: &Array, radius: i64) -> Result<(Array, Array)> {
    let offsets =
        Array::from_tensor(&Tensor::vector(x.dtype(), 1 - radius..=radius))?.laid_along(0, x.rank() + 1)?;
    let low = x.floor()?;
    Ok((low.add(&offsets)?, x.sub(&low)?.sub(&offsets)?.abs()?))
}

fn grid_sample(node: &mut Binder) -> Bound {
    let mode = node.choice("mode", MODES)?;
    let padding = node.choice("padding_mode", PADDINGS)?;
    let data = node.tensor(0, if mode == Mode::Nearest { NATIVE } else { NUMERIC })?;
    let grid = node.tensor(1, FLOAT)?;
    let corners = node.attr_or("align_corners", false)?;
    let exact = if [node.dtype(0)?, node.dtype(1)?].contains(&DType::F64) { DType::F64 } else { DType::F32 };
    let taps = move |unit: Array, len: i64| {
        let x = if corners {
            unit.add(1)?.mul(0.5)?.mul(len - 1)?
        } else {
            unit.add(1)?.mul(len)?.sub(1)?.mul(0.5)?
        };
        // Like the CPU provider, read at the first edge for NaN and for what no integer holds.
        let x = x.keep_where(&x.abs()?.less(i64::MAX)?, if corners { 0.0 } else { -0.5 })?;
        let Taps { at, weights } = match mode {
            Mode::Nearest => Taps { at: x.round()?.unsqueeze(0)?, weights: None },
            Mode::Linear => linear_taps(&x)?,
            Mode::Cubic => {
                let (at, distance) = neighbours(&x, 2)?;
                Taps { at, weights: Some(cubic_weight(&distance)?) }
            }
        };
        let at = match padding {
            Padding::Zeros => at,
            Padding::Border => at.clip(0, len - 1)?,
            Padding::Reflection => {
                // The mirror stands on the outer pixels' centres, or else on their far edges.
                let (period, mirror) =
                    if corners { (2 * len - 2, 2 * len - 2) } else { (2 * len, 2 * len - 1) };
                let folded = at.modulo(&Array::scalar(exact, period.max(1))?)?;
                folded.minimum(folded.neg()?.add(mirror)?)?
            }
        };
        anyhow::Ok(Taps { at, weights })
    };
    node.computes(move |frame| {
        let x = &frame[data];
        let grid = frame[grid].cast(exact)?;
        let fits = x.rank() > 2 && grid.rank() == x.rank() && grid.dim(0)? == x.dim(0)?;
        ensure!(fits && grid.dim(-1)? == x.rank() as i64 - 2, "the grid {grid} does not fit {x}");
        let sides = &x.shape()[2..];
        let points = &grid.shape()[..grid.rank() - 1];
        // A grid lists its coordinates from the last side to the first.
        let coordinate =
            |side: usize| grid.slice_axis(-1, Span::new((sides.len() - 1 - side) as i64, 1))?.reshape(points);
        let taps: Vec<_> = (0..sides.len()).map(|side| taps(coordinate(side)?, sides[side])).try_collect()?;
        let images = [&points[..1], &vec![1; sides.len()]].concat();
        Pixels::new(x)?.sample_in_order(&images, &taps)?.move_axis(-1, 1)
    })
}

fn affine_grid(node: &mut Binder) -> Bound {
    let theta = node.tensor(0, FLOAT)?;
    let size = node.ints(1)?;
    let corners = node.attr_or("align_corners", false)?;
    node.computes(move |frame| {
        let theta = frame[theta].widen()?;
        let size = &frame[size];
        let rank = size.len() as i64 - 2;
        let fits = rank > 0 && theta.shape() == [size[0], rank, rank + 1] && size.iter().all(|&len| len >= 0);
        ensure!(fits, "the matrices {theta} do not fit the size {size:?}");
        let spread = [&size[..1], &vec![1; rank as usize], &[rank]].concat();
        let column = |at| theta.slice_axis(2, Span::new(at, 1))?.reshape(&spread);
        (0..rank).try_fold(column(rank)?, |grid, at| {
            let axis = (rank - at) as usize;
            let len = size[(rank - at) as usize + 1];
            let doubled = Array::iota(len, theta.dtype())?.mul(2)?;
            let unit = match len {
                _ if !corners => doubled.add(1)?.div(len)?,
                // The CPU provider puts a lone point on the far corner.
                1 => doubled.add(2)?,
                _ => doubled.div(len - 1)?,
            };
            grid.add(unit.sub(1)?.laid_along(axis, size.len())?.mul(column(at)?)?)
        })
    })
}
