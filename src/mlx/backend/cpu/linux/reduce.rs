//! Sums, products and extremes over any axes.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::Range;

use anyhow::Result;
use itertools::Itertools;

use super::folds::{Fold, Max, keep_lanes_together, with_fold};
use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::write;
use crate::ir::{DType, Shape};
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Plain};
use crate::mlx::{Array, Reduction};

/// Below this many elements MLX's own loop is as quick.
const LEAST_SIZE: usize = 128;

const LANES: usize = 32;

/// The elements that are read at a time, and the most results that are totalled together.
const BLOCK: usize = 2048;

/// Longer sums are split in halves, which keeps them from drifting and gives other threads a share.
const MOST_TERMS: usize = 256;
const MOST_ELEMENTS: usize = 1 << 14;

/// An operand as `[outer, terms, inner]`.
struct Terms<'a, T, F> {
    x: View<'a, T>,
    terms: usize,
    inner: usize,
    fold: F,
}

#[inline(always)]
fn halved<T: Plain, const HALF: usize>(fold: impl Fold<T>, lanes: &[T]) -> [T; HALF] {
    std::array::from_fn(|at| fold.pair(lanes[at], lanes[HALF + at]))
}

/// `terms` is not empty.
#[inline(always)]
pub fn total<T: Plain>(fold: impl Fold<T>, terms: &[T]) -> T {
    let (vectors, rest) = terms.as_chunks::<LANES>();
    let Some((&(mut lanes), vectors)) = vectors.split_first() else {
        return rest[1..].iter().fold(rest[0], |total, &term| fold.pair(total, term));
    };
    for vector in vectors {
        keep_lanes_together();
        fold.each(&mut lanes, vector);
    }
    // Through memory, the halving cannot split the loop's vectors into narrower ones.
    let lanes = black_box(lanes);
    let four = halved::<T, 4>(fold, &halved::<T, 8>(fold, &halved::<T, 16>(fold, &lanes)));
    let all = fold.pair(fold.pair(four[0], four[2]), fold.pair(four[1], four[3]));
    rest.iter().fold(all, |total, &term| fold.pair(total, term))
}

pub fn largest(row: &[f32]) -> f32 {
    let mut largest = 0.0;
    vectorized!(largest = total(Max, row));
    largest
}

impl<T: Plain, F: Fold<T>> Terms<'_, T, F> {
    /// The totals of some terms, for the `width` results whose very first term is at `start`.
    fn totals(&self, start: usize, width: usize, terms: Range<usize>) -> Vec<T> {
        let fold = self.fold;
        if terms.len() > MOST_TERMS && terms.len() * width > MOST_ELEMENTS {
            let middle = terms.start + terms.len() / 2;
            let (mut low, high) = rayon::join(
                || self.totals(start, width, terms.start..middle),
                || self.totals(start, width, middle..terms.end),
            );
            fold.each(&mut low, &high);
            return low;
        }
        let mut scratch = Vec::new();
        let is_whole_rows = width == self.inner;
        // Several narrow rows fill the lanes together.
        let together = if is_whole_rows { (8 * LANES / width).clamp(1, terms.len()) } else { 1 };
        let first = start + terms.start * self.inner;
        let mut totals = self.x.run(first, together * width, &mut scratch).to_vec();
        let at_once = if is_whole_rows { together * (BLOCK / totals.len()).max(1) } else { 1 };
        vectorized!({
            for term in terms.clone().skip(together).step_by(at_once) {
                let len = at_once.min(terms.end - term) * width;
                for rows in self.x.run(start + term * self.inner, len, &mut scratch).chunks(totals.len()) {
                    fold.each(&mut totals, rows);
                }
            }
            while totals.len() > width {
                let half = (totals.len() / width).div_ceil(2) * width;
                let (low, high) = totals.split_at_mut(half);
                fold.each(low, high);
                totals.truncate(half);
            }
        });
        totals
    }

    /// For results whose terms are so few that those of several are read at once.
    fn write_short(&self, results: &mut [MaybeUninit<T>], finish: &(dyn Fn(&mut [T]) + Sync)) {
        let fold = self.fold;
        let inner = self.inner;
        let size = self.terms * inner;
        let at_once = BLOCK / size;
        for_each_part(results, at_once * inner, BLOCK, |first, results| {
            let mut scratch = Vec::new();
            let mut totals = vec![T::default(); at_once * inner];
            for (block, results) in (first..).zip(results.chunks_mut(at_once * inner)) {
                let x = self.x.run(block * at_once * size, results.len() * self.terms, &mut scratch);
                vectorized!(for (totals, x) in totals.chunks_exact_mut(inner).zip(x.chunks_exact(size)) {
                    if inner == 1 {
                        totals[0] = total(fold, x);
                    } else {
                        totals.copy_from_slice(&x[..inner]);
                        x[inner..].chunks_exact(inner).for_each(|row| fold.each(totals, row));
                    }
                });
                finish(&mut totals);
                write(results, totals.iter().copied());
            }
        });
    }

    fn write(&self, results: &mut [MaybeUninit<T>], finish: &(dyn Fn(&mut [T]) + Sync)) {
        let inner = self.inner;
        if self.terms * inner <= BLOCK {
            return self.write_short(results, finish);
        }
        for_each_part(results, inner, self.terms * inner, |first, results| {
            for (outer, results) in (first..).zip(results.chunks_mut(inner)) {
                for_each_part(results, BLOCK, BLOCK * self.terms, |first, results| {
                    for (block, results) in (first..).zip(results.chunks_mut(BLOCK)) {
                        let start = outer * self.terms * inner + block * BLOCK;
                        let mut totals = self.totals(start, results.len(), 0..self.terms);
                        finish(&mut totals);
                        write(results, totals);
                    }
                });
            }
        });
    }
}

fn run<T: Plain>(
    fold: impl Fold<T>,
    x: &Input,
    axes: Range<usize>,
    results: &mut [MaybeUninit<T>],
    finish: &(dyn Fn(&mut [T]) + Sync),
) {
    let terms = x.dims[axes.clone()].iter().product::<i64>() as usize;
    let inner = x.dims[axes.end..].iter().product::<i64>() as usize;
    Terms { x: View::of(x).merged(), terms, inner, fold }.write(results, finish);
}

/// Reduces neighbouring `axes`.
fn reduce_run(x: &Array, reduction: Reduction, axes: Range<usize>, dims: &[i64]) -> Result<Array> {
    let dtype = x.dtype();
    let terms = x.shape()[axes.clone()].iter().product::<i64>() as f32;
    Array::on_cpu_strided(&[x], dims, dtype, Buffer::Fresh, move |inputs, output| {
        let x = &inputs[0];
        let axes = axes.clone();
        let finish = |totals: &mut [f32]| {
            if reduction == Reduction::Mean {
                totals.iter_mut().for_each(|total| *total /= terms);
            }
        };
        match dtype {
            DType::F32 => with_fold!(reduction, run::<f32>(x, axes, output.elements(), &finish)),
            DType::I32 => with_fold!(reduction, run::<i32>(x, axes, output.elements(), &|_| {})),
            DType::I64 => with_fold!(reduction, run::<i64>(x, axes, output.elements(), &|_| {})),
            _ => with_fold!(reduction, run::<u8>(x, axes, output.elements(), &|_| {})),
        }
    })
}

pub fn reduce(x: &Array, reduction: Reduction, axes: &[usize], dims: &[i64]) -> Option<Result<Array>> {
    let is_taken = match x.dtype() {
        DType::F32 | DType::F16 | DType::BF16 => true,
        DType::I32 | DType::I64 => reduction != Reduction::Mean,
        DType::U8 | DType::Bool => matches!(reduction, Reduction::Max | Reduction::Min),
        _ => false,
    };
    if !is_taken || x.size() < LEAST_SIZE {
        return None;
    }
    // Axes of size one do not part two others.
    let long_axes = x.shape().iter().positions(|&dim| dim > 1).collect_vec();
    let runs = long_axes.chunk_by(|a, b| axes.contains(a) == axes.contains(b));
    let runs = runs.filter(|run| axes.contains(&run[0])).map(|run| run[0]..run[run.len() - 1] + 1);
    // The longest goes first, so that the others have the least to read.
    let runs = runs.sorted_by_key(|run| -x.shape()[run.clone()].iter().product::<i64>()).collect_vec();
    let (last, earlier) = runs.split_last()?;
    Some(Array::in_float32([x], |[x]| {
        let mut x = x.clone();
        for run in earlier {
            let mut kept = Shape::from_slice(x.shape());
            kept[run.clone()].fill(1);
            x = reduce_run(&x, reduction, run.clone(), &kept)?;
        }
        reduce_run(&x, reduction, last.clone(), dims)
    }))
}
