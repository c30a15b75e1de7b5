//! Pooling regions of interest to a fixed size.

use std::collections::BTreeMap;

use super::grid::linear_taps;
use crate::mlx::{Pixels, Taps};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("RoiAlign", 10.., roi_align)
        .limits("Waits for the device if sampling_ratio is 0 and it computes the regions"),
    op("MaxRoiPool", 1.., max_roi_pool).limits("Waits for the device if it computes the regions"),
];

/// The most bins, or samples in a bin, along one side of a region.
const LONGEST: i64 = 1 << 15;

/// Pools together the regions whose bins take the same number of samples on each side, and then
/// restores their order. `pool` gets those numbers and the regions' indices.
fn in_groups(samples: &[[i64; 2]], pool: impl Fn([i64; 2], &[i64]) -> Result<Array>) -> Result<Array> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    (0..).zip(samples).for_each(|(region, &counts)| groups.entry(counts).or_default().push(region));
    if groups.is_empty() {
        return pool([1, 1], &[]);
    }
    let parts: Vec<_> = groups.iter().map(|(&counts, regions)| pool(counts, regions)).try_collect()?;
    let places = (0..).zip(groups.values().flatten()).sorted_by_key(|&(_, region)| region).collect_vec();
    Array::concat(&parts.iter().collect_vec(), 0)?.pick(0, places.len() as i64, |at| places[at as usize].0)
}

fn check_bins(bins: &[i64]) -> Result<[i64; 2]> {
    let bins =
        <[i64; 2]>::try_from(bins).ok().filter(|bins| bins.iter().all(|bin| (1..=LONGEST).contains(bin)));
    bins.with_context(|| format!("the output does not have two sides from 1 to {LONGEST}"))
}

#[derive(Clone, Copy)]
struct Alignment {
    bins: [i64; 2],
    scale: f32,
    half_pixel: bool,
    reduction: Reduction,
}

impl Alignment {
    /// As many samples as a bin has pixels, rounded as the CPU provider does for `dtype`.
    fn samples(&self, corners: &[f64], dtype: DType) -> [i64; 2] {
        let round = |x: f64| if dtype == DType::F64 { x } else { f64::from(x as f32) };
        let place = |at: usize| round(round(corners[at] * f64::from(self.scale)) - self.offset());
        [0, 1].map(|side| {
            let len = round(place(3 - side) - place(1 - side));
            let len = if self.half_pixel { len } else { len.max(1.0) };
            (round(len / self.bins[side] as f64).ceil() as i64).max(0)
        })
    }

    fn offset(&self) -> f64 {
        if self.half_pixel { 0.5 } else { 0.0 }
    }

    /// For the height or the width, which has `len` pixels, over the points `[region, row, column]`.
    fn taps(&self, corners: &Array, side: usize, len: i64, samples: i64) -> Result<Taps> {
        ensure!(samples <= LONGEST, "a bin would take {samples} samples along one side");
        let place = |at: usize| corners.slice_axis(1, Span::new(at as i64, 1))?.unsqueeze(2);
        let start = place(1 - side)?;
        let bins = self.bins[side];
        let extent = place(3 - side)?.sub(&start)?;
        let bin = if self.half_pixel { extent } else { extent.maximum(1)? }.div(bins)?;
        let count = |count, from: f64, axis| {
            Array::from_tensor(&Tensor::vector(bin.dtype(), (0..count).map(|at| at as f64 + from)))?
                .laid_along(axis, 4)
        };
        let within_bin = count(samples, 0.5, 0)?.mul(&bin)?.div(samples)?;
        let x = start.add(count(bins, 0.0, side + 2)?.mul(&bin)?)?.add(within_bin)?;

        // A sample up to one pixel outside reads the edge, and one further out is zero.
        let is_near = x.greater_equal(-1)?.and(x.less_equal(len)?)?;
        let Taps { at, weights } = linear_taps(&x.clip(0, len - 1)?.keep_where(&is_near, -2)?)?;
        let share = if self.reduction == Reduction::Sum { samples } else { 1 };
        let merged = |x: Array| x.reshape(&[&[2 * samples], &x.shape()[2..]].concat());
        Ok(Taps { at: merged(at)?, weights: weights.map(|weights| merged(weights.div(share)?)).transpose()? })
    }
}

fn roi_align(node: &mut Binder) -> Bound {
    let data = node.tensor(0, FLOAT)?;
    let regions = node.tensor(1, FLOAT)?;
    let images = node.tensor(2, INDEX)?;
    let transforms = [("half_pixel", true), ("output_half_pixel", false)];
    let align = Alignment {
        bins: check_bins(&[node.attr_or("output_height", 1)?, node.attr_or("output_width", 1)?])?,
        scale: node.attr_or("spatial_scale", 1.0)?,
        half_pixel: node.version() >= 16 && node.choice("coordinate_transformation_mode", &transforms)?,
        reduction: node.choice("mode", &[("avg", Reduction::Sum), ("max", Reduction::Max)])?,
    };
    let samples = node.attr_or("sampling_ratio", 0)?;
    ensure!(samples >= 0, "sampling_ratio is negative");
    let on_host = if samples == 0 { Some(node.floats(1)?) } else { None };
    node.computes(move |frame| {
        let x = &frame[data];
        let regions = &frame[regions];
        let images = &frame[images];
        let [_, _, height, width] = x.dims()?;
        let [count] = images.dims()?;
        ensure!(regions.shape() == [count, 4], "the regions {regions} do not fit the batch indices {images}");
        let pixels = Pixels::new(x)?;
        let corners = regions.widen()?.scale(align.scale)?.sub(align.offset())?;
        let pool = |samples: [i64; 2], corners: &Array, images: &Array| {
            let taps =
                [align.taps(corners, 0, height, samples[0])?, align.taps(corners, 1, width, samples[1])?];
            pixels.sample(&images.laid_along(0, 3)?, &taps, align.reduction)
        };
        let pooled = match frame.get(on_host) {
            None => pool([samples; 2], &corners, images)?,
            Some(known) => {
                let samples = known.chunks(4).map(|corners| align.samples(corners, x.dtype())).collect_vec();
                in_groups(&samples, |samples, group| {
                    let of_group = |all: &Array| all.pick(0, group.len() as i64, |at| group[at as usize]);
                    pool(samples, &of_group(&corners)?, &of_group(images)?)
                })?
            }
        };
        pooled.move_axis(3, 1)
    })
}

/// The pixels of each of `bins` bins between two corners, on a side that has `len`.
fn bin_spans(first: f32, last: f32, bins: i64, len: i64) -> Vec<Span> {
    let first = f64::from(first.round());
    let last = f64::from(last.round());
    let size = (last - first + 1.0).max(1.0) as f32 / bins as f32;
    let edge = |offset: f32| ((first + f64::from(offset)) as i64).clamp(0, len);
    let span = |bin: i64| {
        let start = edge((bin as f32 * size).floor());
        Span::new(start, edge(((bin + 1) as f32 * size).ceil()) - start)
    };
    (0..bins).map(span).collect()
}

fn max_roi_pool(node: &mut Binder) -> Bound {
    let data = node.tensor(0, FLOAT)?;
    let regions = node.host_tensor(1, FLOAT)?;
    let bins = check_bins(&node.attr::<Vec<i64>>("pooled_shape")?)?;
    let scale = node.attr_or("spatial_scale", 1f32)?;
    node.computes(move |frame| {
        let x = &frame[data];
        let regions = &frame[regions];
        let [_, _, height, width] = x.dims()?;
        let pixels = Pixels::new(x)?;
        ensure!(
            matches!(regions.shape(), [_, 5]),
            "regions of shape {:?} are not rows of five",
            regions.shape()
        );
        let rows = regions.floats();
        let spans = |row: &[f64]| {
            let corner = |at: usize| row[at] as f32 * scale;
            [
                bin_spans(corner(2), corner(4), bins[0], height),
                bin_spans(corner(1), corner(3), bins[1], width),
            ]
        };
        let spans = rows.chunks(5).map(spans).collect_vec();
        // Reading a pixel twice changes no maximum, so rounding up leaves fewer groups at no risk.
        let longest = |spans: &Vec<Span>| spans.iter().fold(1, |most, span| span.len.max(most)) as u64;
        let samples =
            spans.iter().map(|sides| sides.each_ref().map(|side| longest(side).next_power_of_two() as i64));
        let pool = |samples: [i64; 2], group: &[i64]| {
            let count = group.len() as i64;
            let taps = |side: usize| {
                let bins = bins[side];
                let mut dims = [samples[side], count, 1, 1];
                dims[side + 2] = bins;
                let at = Array::table(shape::element_count(&dims)? as i64, |at| {
                    let span =
                        spans[group[(at / bins % count) as usize] as usize][side][(at % bins) as usize];
                    if span.len > 0 { span.start + (at / bins / count).min(span.len - 1) } else { -1 }
                })?;
                anyhow::Ok(Taps { at: at.reshape(&dims)?, weights: None })
            };
            let images = Array::table(count, |at| rows[5 * group[at as usize] as usize] as i64)?;
            pixels.sample(&images.laid_along(0, 3)?, &[taps(0)?, taps(1)?], Reduction::Max)
        };
        in_groups(&samples.collect_vec(), pool)?.move_axis(3, 1)
    })
}
