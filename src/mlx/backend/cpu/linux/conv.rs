//! Convolutions along one or two axes, which lay out only a cache's worth of patches at a time.

use anyhow::Result;
use itertools::Itertools;

use super::matmul::dense_matrix;
use super::patches::{Axis, Patches};
use super::view::View;
use super::{fit_float32, floats, reserve, reserve_copy, winograd};
use crate::ir::shape::Span;
use crate::mlx::{Array, Window};

const UNIT: Window = Window { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

/// Narrower groups are not worth a kernel each.
const LEAST_GROUP_CHANNELS: i64 = 8;

fn by_group(x: &Array, weights: &Array, windows: &[Window], groups: i64) -> Result<Array> {
    let inputs = weights.dim(-1)?;
    let outputs = weights.dim(0)? / groups;
    let one = |group| {
        x.slice_axis(-1, Span::new(group * inputs, inputs))?.conv(
            &weights.slice_axis(0, Span::new(group * outputs, outputs))?,
            windows,
            1,
        )
    };
    let results: Vec<_> = (0..groups).map(one).try_collect()?;
    Array::concat(&results.iter().collect_vec(), -1)
}

pub fn conv(x: &Array, weights: &Array, windows: &[Window], dims: &[i64]) -> Option<Result<Array>> {
    let axis = |at: usize| Axis { window: windows[at], dim: x.shape()[1 + at], count: dims[1 + at] as usize };
    let axes = match windows.len() {
        1 => [Axis { window: UNIT, dim: 1, count: 1 }, axis(0)],
        2 => [axis(0), axis(1)],
        _ => return None,
    };
    let &channels = x.shape().last()?;
    let &inputs = weights.shape().last()?;
    let outputs = weights.shape()[0];
    let is_dense = inputs == channels;
    if !fit_float32([x, weights]) {
        return None;
    }
    if !(is_dense || inputs == 1 && outputs == channels) {
        return (inputs >= LEAST_GROUP_CHANNELS).then(|| by_group(x, weights, windows, channels / inputs));
    }
    Some(Array::in_float32([x, weights], |operands| {
        reserve_copy(x)?;
        reserve(weights.size())?;
        floats(&operands, dims, move |inputs, results| {
            let x = View::of(&inputs[0]).into_dense();
            let weights = View::of(&inputs[1]);
            let patches = Patches { x: &x, axes, channels: channels as usize };
            if is_dense {
                let weights = weights.into_dense();
                if !winograd::convolve(&patches, &weights, results) {
                    patches.convolve(dense_matrix(&weights, patches.len()), results);
                }
                return;
            }
            let channels_last: Vec<_> = (1..inputs[1].dims.len()).chain([0]).collect();
            patches.convolve_each_channel(&weights.transposed(&channels_last).into_dense(), results);
        })
    }))
}
