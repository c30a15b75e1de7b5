//! Linear algebra that `rten-gemm` lacks: products of integers and float64, determinants and distances.

use std::mem::MaybeUninit;

use anyhow::Result;
use itertools::Itertools;

use super::copy::{dense_elements, row_major_strides};
use super::folds::{Arithmetic, keep_lanes_together};
use super::threads::{for_each_part, vectorized};
use super::{floats, reserve, reserve_copy, write};
use crate::ir::{DType, shape};
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Plain};
use crate::mlx::runtime::counters;

/// The part of a product that stays in registers.
const ROWS: usize = 4;
const COLUMNS: usize = 16;

/// The vectors whose distances are summed together.
const LANES: usize = 32;

/// Writes the product of `N` rows of `a` with `b`.
#[inline(always)]
fn multiply_rows<T: Arithmetic, const N: usize>(a: &[T], b: &[T], results: &mut [MaybeUninit<T>]) {
    let depth = a.len() / N;
    let columns = results.len() / N;
    let a: [&[T]; N] = std::array::from_fn(|row| &a[row * depth..][..depth]);
    let whole = columns - columns % COLUMNS;
    for first in (0..whole).step_by(COLUMNS) {
        let mut sums = [[T::default(); COLUMNS]; N];
        for term in 0..depth {
            keep_lanes_together();
            let b: [T; COLUMNS] = *b[term * columns + first..].first_chunk().expect("the tile is whole");
            for row in 0..N {
                let factor = a[row][term];
                sums[row] = std::array::from_fn(|at| sums[row][at].plus(factor.times(b[at])));
            }
        }
        for row in 0..N {
            results[row * columns + first..][..COLUMNS].copy_from_slice(&sums[row].map(MaybeUninit::new));
        }
    }
    for (row, column) in (0..N).cartesian_product(whole..columns) {
        let pairs = a[row].iter().zip(b[column..].iter().step_by(columns));
        results[row * columns + column].write(pairs.fold(T::default(), |sum, (&a, &b)| sum.plus(a.times(b))));
    }
}

/// The matrix of a stack that broadcasts to index `at` of the axes `batch`.
fn matrix_at(stack: &Input, batch: &[i64], mut at: usize) -> usize {
    let own = &stack.dims[..stack.dims.len() - 2];
    let mut index = 0;
    for ((&dim, stride), &whole) in own.iter().zip(row_major_strides(own)).rev().zip(batch.iter().rev()) {
        index += at % whole as usize % dim as usize * stride as usize;
        at /= whole as usize;
    }
    index
}

fn multiply_stacks<T: Arithmetic>(inputs: &[Input], dims: &[i64], results: &mut [MaybeUninit<T>]) {
    let [a, b] = [0, 1].map(|at| dense_elements::<T>(&inputs[at]));
    let (batch, &[rows, columns]) = dims.split_last_chunk().expect("a product has two axes");
    let [rows, columns] = [rows, columns].map(|dim| dim as usize);
    let depth = inputs[0].dims[inputs[0].dims.len() - 1] as usize;
    for_each_part(results, rows * columns, rows * columns * depth, |first, results| {
        for (at, results) in (first..).zip(results.chunks_mut(rows * columns)) {
            let a = &a[matrix_at(&inputs[0], batch, at) * rows * depth..][..rows * depth];
            let b = &b[matrix_at(&inputs[1], batch, at) * depth * columns..][..depth * columns];
            for_each_part(results, ROWS * columns, ROWS * columns * depth, |first, results| {
                let tiles =
                    a[first * ROWS * depth..].chunks(ROWS * depth).zip(results.chunks_mut(ROWS * columns));
                vectorized!(for (a, results) in tiles {
                    if a.len() == ROWS * depth {
                        multiply_rows::<T, ROWS>(a, b, results);
                        continue;
                    }
                    for (a, results) in a.chunks(depth).zip(results.chunks_mut(columns)) {
                        multiply_rows::<T, 1>(a, b, results);
                    }
                });
            });
        }
    });
}

/// A product of stacks of matrices of float64, or of integers of at least 32 bits.
pub fn wide_product(a: &Array, b: &Array) -> Option<Result<Array>> {
    let dtype = a.dtype();
    if dtype == DType::F32 || dtype.size() < 4 || b.dtype() != dtype || a.size() == 0 || b.size() == 0 {
        return None;
    }
    let batch = shape::broadcast(&a.shape()[..a.rank() - 2], &b.shape()[..b.rank() - 2]).ok()?;
    let columns = b.dim(-1).ok()?;
    Some(a.by_rows(columns, |a, rows| {
        reserve_copy(a)?;
        reserve_copy(b)?;
        let dims = [&*batch, &[rows.len, columns]].concat();
        Array::on_cpu_strided(&[a, b], &dims.clone(), dtype, Buffer::Fresh, move |inputs, output| match dtype
        {
            DType::F64 => multiply_stacks::<f64>(inputs, &dims, output.elements()),
            DType::I64 | DType::U64 => multiply_stacks::<i64>(inputs, &dims, output.elements()),
            _ => multiply_stacks::<i32>(inputs, &dims, output.elements()),
        })
    }))
}

/// By elimination, with the largest pivot in each column.
#[inline(always)]
fn eliminate(matrix: &mut [f64], side: usize) -> f64 {
    let mut product = 1.0;
    for column in 0..side {
        let (top, below) = matrix[column * side..].split_at_mut(side);
        let size = |row: &[f64]| row[column].abs();
        let best =
            below.chunks_exact_mut(side).reduce(|best, row| if size(row) > size(best) { row } else { best });
        if let Some(best) = best.filter(|best| size(best) > size(top)) {
            top.swap_with_slice(best);
            product = -product;
        }
        let pivot = top[column];
        product *= pivot;
        let inverse = if pivot == 0.0 { 1.0 } else { pivot.recip() };
        for row in below.chunks_exact_mut(side) {
            let factor = row[column] * inverse;
            row[column + 1..].iter_mut().zip(&top[column + 1..]).for_each(|(x, above)| *x -= factor * above);
        }
    }
    product
}

fn write_determinants<T: Plain + Into<f64>>(x: &Input, narrow: fn(f64) -> T, results: &mut [MaybeUninit<T>]) {
    let side = x.dims[x.dims.len() - 1] as usize;
    let x = dense_elements::<T>(x);
    for_each_part(results, 1, side.pow(3), |first, results| {
        let mut room = vec![0.0; side * side];
        vectorized!(for (result, matrix) in
            results.iter_mut().zip(x[first * side * side..].chunks(side * side))
        {
            room.iter_mut().zip(matrix).for_each(|(wide, &x)| *wide = x.into());
            result.write(narrow(eliminate(&mut room, side)));
        });
    });
}

/// For square matrices of float32 or float64.
pub fn determinant(x: &Array) -> Option<Result<Array>> {
    let (batch, &[_, side]) = x.shape().split_last_chunk().filter(|_| x.size() > 0)?;
    let dtype = x.dtype();
    counters::performs(side as usize, x.size());
    Some(reserve(2 * (side * side) as usize).and_then(|()| reserve_copy(x)).and_then(|()| {
        Array::on_cpu_strided(&[x], batch, dtype, Buffer::Fresh, move |inputs, output| match dtype {
            DType::F64 => write_determinants(&inputs[0], |x| x, output.elements()),
            _ => write_determinants(&inputs[0], |x| x as f32, output.elements()),
        })
    }))
}

/// From each row of `x` to each row of `vectors`.
pub fn squared_distances(x: &Array, vectors: &Array) -> Option<Result<Array>> {
    let [rows, size] = x.dims().ok()?;
    let [count, _] = vectors.dims().ok()?;
    if [x, vectors].iter().any(|operand| operand.dtype() != DType::F32 || operand.size() == 0) {
        return None;
    }
    let dims = [rows, count];
    let [size, count] = [size, count].map(|dim| dim as usize);
    let kernel = move |inputs: &[Input], results: &mut [MaybeUninit<f32>]| {
        let [x, vectors] = [0, 1].map(|at| dense_elements::<f32>(&inputs[at]));
        let mut panels = vec![[0.0; LANES]; count.div_ceil(LANES) * size];
        for (at, vector) in vectors.chunks(size).enumerate() {
            panels[at / LANES * size..].iter_mut().zip(vector).for_each(|(lanes, &x)| lanes[at % LANES] = x);
        }
        for_each_part(results, count, count * size, |first, results| {
            vectorized!(for (x, results) in x[first * size..].chunks(size).zip(results.chunks_mut(count)) {
                for (panel, results) in panels.chunks(size).zip(results.chunks_mut(LANES)) {
                    let mut sums = [0.0; LANES];
                    for (lanes, x) in panel.iter().zip(x) {
                        keep_lanes_together();
                        sums.iter_mut().zip(lanes).for_each(|(sum, y)| *sum += (x - y) * (x - y));
                    }
                    write(results, sums);
                }
            });
        });
    };
    counters::performs(3 * count, x.size());
    Some(reserve(count.next_multiple_of(LANES) * size).and_then(|()| floats(&[x, vectors], &dims, kernel)))
}
