//! Functions of the last axis: softmax, norms and rotations.

use std::mem::MaybeUninit;

use anyhow::Result;
use itertools::{Itertools, izip};
use rten_simd::{SimdOp, SimdUnaryOp};
use rten_vecmath::{Exp, Normalize, NormalizeOptions, Softmax};

use super::reduce::largest;
use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::{fit_float32, floats, write};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::Input;

/// Calls `work` with the index of each row of `x`, the row, and its place in `results`.
fn for_each_row(
    x: &Input,
    results: &mut [MaybeUninit<f32>],
    work: impl Fn(usize, &[f32], &mut [MaybeUninit<f32>]) + Sync,
) {
    let width = x.dims[x.dims.len() - 1] as usize;
    let x = View::of(x).merged();
    for_each_part(results, width, 3 * width, |first, results| {
        let mut scratch = Vec::new();
        for (row, results) in (first..).zip(results.chunks_mut(width)) {
            work(row, x.run(row * width, width, &mut scratch), results);
        }
    });
}

pub fn softmax(x: &Array) -> Option<Result<Array>> {
    let kernel = |inputs: &[Input], results: &mut _| {
        for_each_row(&inputs[0], results, |_, row, results| _ = Softmax::new(row, results).dispatch());
    };
    fit_float32([x]).then(|| Array::in_float32([x], |[x]| floats(&[x], x.shape(), kernel)))
}

pub fn log_softmax(x: &Array) -> Option<Result<Array>> {
    let kernel = |inputs: &[Input], results: &mut _| {
        for_each_row(&inputs[0], results, |_, row, results| {
            // The library's own shares a loop with its softmax, which the compiler then inlines in neither.
            let peak = largest(row);
            let below_peak = NormalizeOptions { pre_scale_bias: peak, ..Default::default() };
            let weights = Normalize::new(row, results, below_peak).dispatch();
            Exp {}.map_mut(weights);
            let log_sum = (average(weights, |x| x) * row.len() as f32).ln();
            vectorized!(write(results, row.iter().map(|x| x - peak - log_sum)));
        });
    };
    (fit_float32([x]) && x.size() > 0).then(|| Array::in_float32([x], |[x]| floats(&[x], x.shape(), kernel)))
}

pub fn layer_norm(
    x: &Array,
    gain: Option<&Array>,
    bias: Option<&Array>,
    epsilon: f32,
) -> Option<Result<Array>> {
    normalize(x, true, [gain, bias], epsilon)
}

pub fn rms_norm(x: &Array, gain: Option<&Array>, epsilon: f32) -> Option<Result<Array>> {
    normalize(x, false, [gain, None], epsilon)
}

fn normalize(x: &Array, centers: bool, affine: [Option<&Array>; 2], epsilon: f32) -> Option<Result<Array>> {
    let width = *x.shape().last()?;
    let fits = |vector: &&Array| vector.shape() == [width] && vector.dtype() == x.dtype();
    if !fit_float32([x]) || !affine.iter().flatten().all(fits) {
        return None;
    }
    let given = affine.map(|vector| vector.is_some());
    let [gain, bias] = affine.map(|vector| vector.unwrap_or(x));
    let kernel = move |inputs: &[Input], results: &mut _| {
        let [gain, bias] = [0, 1].map(|at| given[at].then(|| View::of(&inputs[1 + at]).into_dense()));
        for_each_row(&inputs[0], results, |_, row, results| {
            let mean = if centers { average(row, |x| x) } else { 0.0 };
            let variance = average(row, |x| (x - mean) * (x - mean));
            let options = NormalizeOptions {
                pre_scale_bias: mean,
                scale: (variance + epsilon).sqrt().recip(),
                element_scale: gain.as_deref(),
                element_bias: bias.as_deref(),
                bias: 0.0,
            };
            Normalize::new(row, results, options).dispatch();
        });
    };
    Some(Array::in_float32([x, gain, bias], |operands| floats(&operands, x.shape(), kernel)))
}

/// Sums a part at a time, since one long float32 sum drifts.
fn average(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut total = 0.0;
    vectorized!(for part in row.chunks(4096) {
        let mut sums = [0.0; 16];
        let (vectors, rest) = part.as_chunks::<16>();
        for vector in vectors {
            sums.iter_mut().zip(vector).for_each(|(sum, &x)| *sum += term(x));
        }
        total += f64::from(sums.iter().sum::<f32>() + rest.iter().map(|&x| term(x)).sum::<f32>());
    });
    (total / row.len() as f64) as f32
}

pub fn rope(x: &Array, periods: &Array, interleaved: bool, first: &Array) -> Option<Result<Array>> {
    let [batch, heads, length, size] = x.dims().ok()?.map(|dim| dim as usize);
    let half = periods.size();
    let fits = (1..=size / 2).contains(&half) && [1, batch].contains(&first.size());
    if !fits || [x, periods, first].map(Array::dtype) != [DType::F32, DType::F32, DType::I32] {
        return None;
    }
    Some(floats(&[x, periods, first], x.shape(), move |inputs, results| {
        let periods = View::<f32>::of(&inputs[1]).into_dense();
        let first = View::<i32>::of(&inputs[2]).into_dense();
        let positions = first.iter().flat_map(|&first| (0..length).map(move |at| first as f32 + at as f32));
        let angles =
            positions.cartesian_product(&*periods).map(|(position, period)| position * period.recip());
        let (sines, cosines): (Vec<_>, Vec<_>) = angles.map(f32::sin_cos).unzip();
        for_each_row(&inputs[0], results, |row, x, results| {
            let at = (row / (heads * length) % first.len() * length + row % length) * half;
            turn(x, &cosines[at..][..half], &sines[at..][..half], interleaved, results);
        });
    }))
}

/// Rotates as many pairs of a row as there are sines.
fn turn(x: &[f32], cosines: &[f32], sines: &[f32], interleaved: bool, results: &mut [MaybeUninit<f32>]) {
    let half = sines.len();
    let (turned, kept) = results.split_at_mut(2 * half);
    write(kept, x[2 * half..].iter().copied());
    if interleaved {
        for (pair, &[a, b], sin, cos) in izip!(turned.as_chunks_mut::<2>().0, x.as_chunks().0, sines, cosines)
        {
            write(pair, [a * cos - b * sin, a * sin + b * cos]);
        }
        return;
    }
    let (low, high) = turned.split_at_mut(half);
    vectorized!(for (low, high, a, b, sin, cos) in izip!(low, high, x, &x[half..], sines, cosines) {
        low.write(a * cos - b * sin);
        high.write(a * sin + b * cos);
    });
}

/// Like [`rope`], with cosines and sines of `[batch or 1, length, at least pairs]`.
pub fn rotate(
    x: &Array,
    [cosines, sines]: [&Array; 2],
    pairs: i64,
    interleaved: bool,
) -> Option<Result<Array>> {
    let [_, heads, length, _] = x.dims().ok()?.map(|dim| dim as usize);
    let [entries, _, width] = cosines.dims().ok()?.map(|dim| dim as usize);
    if !fit_float32([x, cosines, sines]) || x.size() == 0 || sines.shape() != cosines.shape() {
        return None;
    }
    // Heads that were split from tokens keep that layout, so that joining them again moves nothing.
    let is_by_token = x.untransposed().1.is_some_and(|order| **order == [0, 2, 1, 3]);
    let order: &[i64] = if is_by_token { &[0, 2, 1, 3] } else { &[0, 1, 2, 3] };
    let kernel = move |inputs: &[Input], results: &mut _| {
        let [cosines, sines] = [1, 2].map(|at| View::<f32>::of(&inputs[at]).into_dense());
        for_each_row(&inputs[0], results, |row, x, results| {
            let token = if is_by_token { row / heads } else { row } % length;
            let at = (row / (heads * length) % entries * length + token) * width;
            let ours = at..at + pairs as usize;
            turn(x, &cosines[ours.clone()], &sines[ours], interleaved, results);
        });
    };
    Some(Array::in_float32([x, cosines, sines], |[x, cosines, sines]| {
        let x = x.transpose(order)?;
        floats(&[&x, cosines, sines], x.shape(), kernel)?.transpose(order)
    }))
}
