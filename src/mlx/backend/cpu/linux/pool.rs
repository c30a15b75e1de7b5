//! The sum or the maximum of sliding windows, with the channels first or last.
//!
//! For each row of results, the rows that its windows cover are folded into one, and the windows then
//! slide along that. So no padding is made, and a window costs the sum of its sides.

use std::cmp::Ordering;
use std::mem::MaybeUninit;
use std::ops::Range;

use anyhow::Result;
use itertools::{Itertools, izip};

use super::copy::dense_elements;
use super::folds::{Fold, Max, Sum};
use super::threads::{for_each_part, vectorized};
use super::{fit_float32, reserve_copy, write};
use crate::ir::{DType, Shape};
use crate::mlx::array::layout::inverse;
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Output, Plain};
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Reduction, Window};

/// An axis as it lies in memory. Those of the batch and the channels have [`Window::UNIT`].
#[derive(Clone, Copy)]
struct Side {
    window: Window,
    dim: i64,
    count: i64,
}

/// The steps, of `limit`, at which `start + step * stride` lies on an axis of size `dim`.
#[inline(always)]
fn inside(start: i64, stride: i64, limit: i64, dim: i64) -> Range<usize> {
    let below = |end: i64| match stride {
        1 => (end - start).clamp(0, limit) as usize,
        _ => ((end - start + stride - 1) / stride).clamp(0, limit) as usize,
    };
    below(0)..below(dim)
}

impl Side {
    /// The indices that the window at a position covers.
    #[inline(always)]
    fn covered(&self, position: usize) -> impl Iterator<Item = usize> {
        let Window { size, stride, dilation, before, .. } = self.window;
        let start = position as i64 * stride - before;
        inside(start, dilation, size, self.dim).map(move |tap| (start + tap as i64 * dilation) as usize)
    }

    /// Folds the windows along a `row`, each of whose positions has `inner` elements, into `totals`.
    #[inline(always)]
    fn slide<T: Plain>(&self, fold: impl Fold<T>, row: &[T], inner: usize, totals: &mut [T]) {
        let Window { size, stride, dilation, before, .. } = self.window;
        if size > self.count * 4 || inner > 1 && stride > 1 {
            for (position, totals) in totals.chunks_exact_mut(inner).enumerate() {
                for at in self.covered(position) {
                    fold.each(totals, &row[at * inner..]);
                }
            }
            return;
        }
        for tap in 0..size {
            let start = tap * dilation - before;
            let positions = inside(start, stride, self.count, self.dim);
            if positions.is_empty() {
                continue;
            }
            let terms = &row[(start + positions.start as i64 * stride) as usize * inner..];
            let totals = &mut totals[positions.start * inner..positions.end * inner];
            match stride {
                1 => fold.each(totals, terms),
                2 => {
                    let (last, others) = totals.split_last_mut().expect("there are positions");
                    *last = fold.pair(*last, terms[2 * others.len()]);
                    for (total, pair) in others.iter_mut().zip(terms.as_chunks::<2>().0) {
                        *total = fold.pair(*total, pair[0]);
                    }
                }
                _ => {
                    for (total, &term) in totals.iter_mut().zip(terms.iter().step_by(stride as usize)) {
                        *total = fold.pair(*total, term);
                    }
                }
            }
        }
    }
}

/// Fills in the `positions` along `sides` of a row-major index, and returns its index on earlier axes.
fn split_index(mut index: usize, sides: &[Side], positions: &mut [usize]) -> usize {
    for (position, side) in positions.iter_mut().zip(sides).rev() {
        *position = index % side.count as usize;
        index /= side.count as usize;
    }
    index
}

/// Lists the rows that the windows at `positions` of `sides` cover, after the row `first` of earlier axes.
fn covered_rows(sides: &[Side], positions: &[usize], first: usize, rows: &mut Vec<usize>) {
    match sides {
        [] => rows.push(first),
        [side] => rows.extend(side.covered(positions[0]).map(|at| first * side.dim as usize + at)),
        [side, later @ ..] => {
            for at in side.covered(positions[0]) {
                covered_rows(later, &positions[1..], first * side.dim as usize + at, rows);
            }
        }
    }
}

fn run<T: Plain>(fold: impl Fold<T>, inputs: &[Input], sides: &[Side], results: &mut [MaybeUninit<T>]) {
    let x = dense_elements::<T>(&inputs[0]);
    let fill = inputs[1].elements::<T>()[0];
    let along = sides.iter().rposition(|side| side.window != Window::UNIT).unwrap_or(0);
    let outer = &sides[..along];
    let side = &sides[along];
    let inner = sides[along + 1..].iter().map(|side| side.dim as usize).product::<usize>();
    let length = side.dim as usize * inner;
    let width = side.count as usize * inner;
    for_each_part(results, width, 2 * length.max(width), |first, results| {
        let mut positions = vec![0; outer.len()];
        split_index(first, outer, &mut positions);
        let mut rows = Vec::new();
        let mut folded = Vec::new();
        let mut totals = vec![fill; width];
        vectorized!(for results in results.chunks_exact_mut(width) {
            rows.clear();
            covered_rows(outer, &positions, 0, &mut rows);
            totals.fill(fill);
            if let Some((top, others)) = rows.split_first() {
                let mut row = &x[top * length..][..length];
                if let Some((second, others)) = others.split_first() {
                    folded.resize(length, fill);
                    for (total, (&a, &b)) in folded.iter_mut().zip(row.iter().zip(&x[second * length..])) {
                        *total = fold.pair(a, b);
                    }
                    for other in others {
                        fold.each(&mut folded, &x[other * length..]);
                    }
                    row = &folded;
                }
                side.slide(fold, row, inner, &mut totals);
            }
            write(results, totals.iter().copied());
            for (position, side) in positions.iter_mut().zip(outer).rev() {
                *position += 1;
                if *position < side.count as usize {
                    break;
                }
                *position = 0;
            }
        });
    });
}

/// `x` has its channels last, `counts` has the windows along each side, and `fill` changes no total.
pub fn pool(
    x: &Array,
    windows: &[Window],
    counts: &[i64],
    reduction: Reduction,
    fill: &Array,
) -> Option<Result<Array>> {
    let is_taken = match x.dtype() {
        DType::F32 | DType::F16 | DType::BF16 => matches!(reduction, Reduction::Sum | Reduction::Max),
        DType::U8 | DType::I8 => reduction == Reduction::Max,
        _ => false,
    };
    if !is_taken || x.size() == 0 {
        return None;
    }
    let whole = |dim| Side { window: Window::UNIT, dim, count: dim };
    let mut sides = x.shape().iter().copied().map(whole).collect_vec();
    for (side, (&window, &count)) in sides[1..].iter_mut().zip(windows.iter().zip(counts)) {
        *side = Side { window, dim: side.dim, count };
    }
    let (stored, order) = x.untransposed();
    let order = order.cloned().unwrap_or_else(|| (0..x.rank() as i64).collect());
    let sides = inverse(&order).iter().map(|&axis| sides[axis as usize]).collect_vec();
    let dims: Shape = sides.iter().map(|side| side.count).collect();
    let pooled = Array::in_float32([stored, fill], |[x, fill]| {
        let dtype = x.dtype();
        counters::performs(sides.iter().map(|side| side.window.size.min(side.dim) as usize).sum(), x.size());
        let x = if x.may_need_a_copy() { &x.dense()?.launched()? } else { x };
        Array::on_cpu_strided(&[x, fill], &dims, dtype, Buffer::Fresh, move |inputs, output| match dtype {
            DType::U8 => run::<u8>(Max, inputs, &sides, output.elements()),
            DType::I8 => run::<i8>(Max, inputs, &sides, output.elements()),
            _ if reduction == Reduction::Max => run::<f32>(Max, inputs, &sides, output.elements()),
            _ => run::<f32>(Sum, inputs, &sides, output.elements()),
        })
    });
    Some(pooled.and_then(|pooled| pooled.transpose(&order)))
}

/// For each of the `maxima` of channels-first `x`, the first place in its plane's window that holds it.
pub fn places_of_maxima(x: &Array, maxima: &Array, windows: &[Window]) -> Option<Result<Array>> {
    if !fit_float32([x]) || x.size() == 0 {
        return None;
    }
    let side = |(&window, &dim, &count)| Side { window, dim, count };
    let sides = izip!(windows, &x.shape()[2..], &maxima.shape()[2..]).map(side).collect_vec();
    let area: usize = sides.iter().map(|side| side.dim as usize).product();
    let kernel = move |inputs: &[Input], output: Output| {
        let [x, maxima] = [0, 1].map(|at| dense_elements::<f32>(&inputs[at]));
        let (side, outer) = sides.split_last().expect("a window has an axis");
        let width = side.count as usize;
        for_each_part(output.elements::<i64>(), width, 8 * width, |first, results| {
            let mut positions = vec![0; outer.len()];
            let mut rows = Vec::new();
            for (line, results) in (first..).zip(results.chunks_mut(width)) {
                let plane = &x[split_index(line, outer, &mut positions) * area..][..area];
                rows.clear();
                covered_rows(outer, &positions, 0, &mut rows);
                let place = |(position, maximum): (usize, &f32)| {
                    let is_best = |&at: &usize| plane[at].partial_cmp(maximum) != Some(Ordering::Less);
                    let in_row = |row: &usize| {
                        side.covered(position).map(|at| row * side.dim as usize + at).find(is_best)
                    };
                    rows.iter().find_map(in_row).unwrap_or(area - 1) as i64
                };
                write(results, maxima[line * width..][..width].iter().enumerate().map(place));
            }
        });
    };
    let launch = || {
        reserve_copy(x)?;
        reserve_copy(maxima)?;
        Array::on_cpu_strided(
            &[&x.widen()?, &maxima.widen()?],
            maxima.shape(),
            DType::I64,
            Buffer::Fresh,
            kernel,
        )
    };
    Some(launch())
}
