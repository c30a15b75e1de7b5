//! Weighted sums of neighbours along one axis, as Resize takes them, and around points, as GridSample does.

use std::mem::MaybeUninit;

use anyhow::Result;
use itertools::{Itertools, izip};

use super::copy::dense_elements;
use super::folds::{Fold, Max};
use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::{floats, reserve_copy, write};
use crate::ir::DType;
use crate::mlx::backend::cpu::primitive::Input;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Reduction};

/// Rows narrower than this are summed an element at a time.
const LEAST_WIDTH: usize = 8;

/// `sources`, which are in range, and `weights` list the same number of terms for each of `len` results.
pub fn resample(x: &Array, axis: usize, len: i64, sources: &[u32], weights: &[f32]) -> Option<Result<Array>> {
    if x.dtype() != DType::F32 || x.size() == 0 || sources.is_empty() {
        return None;
    }
    let dims = x.shape_with(axis, len);
    let len = len as usize;
    let taps = sources.len() / len;
    let inner = x.shape()[axis + 1..].iter().product::<i64>() as usize;
    let plane = x.shape()[axis] as usize * inner;
    let sources = sources.to_vec();
    let weights = weights.to_vec();
    if let Err(error) = reserve_copy(x) {
        return Some(Err(error));
    }
    Some(floats(&[x], &dims, move |inputs, results| {
        let x = dense_elements::<f32>(&inputs[0]);
        if inner < LEAST_WIDTH {
            return for_each_part(results, len * inner, len * inner * taps, |first, results| {
                for (x, results) in x[first * plane..].chunks(plane).zip(results.chunks_mut(len * inner)) {
                    if (taps, inner) == (2, 1) {
                        let terms = sources.as_chunks::<2>().0.iter().zip(weights.as_chunks::<2>().0);
                        write(
                            results,
                            terms.map(|(at, by)| x[at[0] as usize] * by[0] + x[at[1] as usize] * by[1]),
                        );
                        continue;
                    }
                    let outputs =
                        izip!(results.chunks_mut(inner), sources.chunks(taps), weights.chunks(taps));
                    for (results, sources, weights) in outputs {
                        let term =
                            |column: usize, (&at, by): (&u32, &f32)| x[at as usize * inner + column] * by;
                        let sum = |column| sources.iter().zip(weights).map(|tap| term(column, tap)).sum();
                        write(results, (0..inner).map(sum));
                    }
                }
            });
        }
        for_each_part(results, inner, inner * taps, |first, results| {
            let mut totals = vec![0.0; inner];
            let mut x = &x[first / len * plane..];
            let mut output = first % len;
            vectorized!(for results in results.chunks_exact_mut(inner) {
                let row = |tap: usize| &x[sources[output * taps + tap] as usize * inner..][..inner];
                let weights = &weights[output * taps..][..taps];
                if let &[low, high] = weights {
                    write(results, row(0).iter().zip(row(1)).map(|(a, b)| a * low + b * high));
                } else {
                    totals.fill(-0.0);
                    for (tap, weight) in weights.iter().enumerate() {
                        totals.iter_mut().zip(row(tap)).for_each(|(total, term)| *total += term * weight);
                    }
                    write(results, totals.iter().copied());
                }
                output += 1;
                if output == len {
                    output = 0;
                    x = &x[plane..];
                }
            });
        });
    }))
}

/// For each point, the sum or maximum over the first axis of `index` of those `rows`, times `weights`.
pub fn sample(
    rows: &Array,
    index: &Array,
    weights: Option<&Array>,
    reduction: Reduction,
) -> Option<Result<Array>> {
    let [_, width] = rows.dims().ok()?;
    let is_taken = matches!(reduction, Reduction::Sum | Reduction::Max)
        && [rows.dtype(), index.dtype()] == [DType::F32, DType::I32]
        && weights.is_none_or(|weights| weights.dtype() == DType::F32);
    if !is_taken || rows.size() == 0 || index.size() == 0 {
        return None;
    }
    let dims = [&index.shape()[1..], &[width]].concat();
    let terms = index.shape()[0] as usize;
    let points = index.size() / terms;
    let width = width as usize;
    let kernel = move |inputs: &[Input], results: &mut [MaybeUninit<f32>]| {
        let rows = dense_elements::<f32>(&inputs[0]);
        let index = dense_elements::<i32>(&inputs[1]);
        let weights =
            inputs.get(2).map(|weights| View::<f32>::of(weights).broadcast(inputs[1].dims).into_dense());
        for_each_part(results, width, width * terms, |first, results| {
            let mut totals = vec![0.0; width];
            vectorized!(for (point, results) in (first..).zip(results.chunks_exact_mut(width)) {
                totals.fill(if reduction == Reduction::Max { f32::NEG_INFINITY } else { -0.0 });
                for at in (0..terms).map(|term| term * points + point) {
                    let weight = weights.as_ref().map_or(1.0, |weights| weights[at]);
                    let pairs = totals.iter_mut().zip(&rows[index[at] as usize * width..]);
                    if reduction == Reduction::Max {
                        pairs.for_each(|(total, x)| *total = Max.pair(*total, x * weight));
                    } else {
                        pairs.for_each(|(total, x)| *total += x * weight);
                    }
                }
                write(results, totals.iter().copied());
            });
        });
    };
    counters::performs(2 * width, index.size());
    Some(floats(&[rows, index].into_iter().chain(weights).collect_vec(), &dims, kernel))
}
