//! Products with one matrix of weights. Stacks of matrices reach `rten-gemm` through MLX's BLAS calls.

use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::Range;

use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmUninitOptions};
use rten_tensor::{Matrix, MatrixLayout};

use super::threads::{Scattered, for_each_part, vectorized};
use super::view::View;
use super::{floats, panels, reserve, reserve_copy, write};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::array::size;
use crate::mlx::runtime::counters;

/// Rows of the left operand in one task: a multiple of every machine's register tile, and few
/// enough that the library does not split them again.
pub const TILE_ROWS: usize = 48;

/// Likewise, for the right operand's columns.
const TILE_COLUMNS: usize = 64;

/// The library's own blocks of columns outgrow the second-level cache.
const STRIP_COLUMNS: usize = 96;

thread_local! {
    static GEMM: GemmExecutor = GemmExecutor::new();
}

pub fn dense_matrix(elements: &[f32], columns: usize) -> Matrix<'_> {
    Matrix::from_data([elements.len() / columns, columns], elements)
}

/// Lays out a right operand that several products share.
pub fn pack(b: Matrix) -> rten_gemm::PackedBMatrix<f32> {
    GEMM.with(|gemm| gemm.prepack_b(b))
}

pub fn multiply_into<'a>(
    results: &'a mut [MaybeUninit<f32>],
    a: Matrix,
    b: GemmInputB<f32>,
    alpha: f32,
) -> &'a mut [f32] {
    let options = GemmUninitOptions { alpha, ..Default::default() };
    GEMM.with(|gemm| gemm.gemm_uninit(results, GemmInputA::Unpacked(a), b, options)).expect("the sizes agree")
}

/// The product, in the spare room of an empty `scratch`.
pub fn multiply<'a>(scratch: &'a mut Vec<f32>, a: Matrix, b: GemmInputB<f32>, alpha: f32) -> &'a mut [f32] {
    let len = a.rows() * b.cols();
    scratch.reserve(len);
    multiply_into(&mut scratch.spare_capacity_mut()[..len], a, b, alpha)
}

fn tiles(count: usize, size: usize) -> impl IndexedParallelIterator<Item = Range<usize>> {
    (0..count).into_par_iter().step_by(size).map(move |at| at..count.min(at + size))
}

/// `alpha * x @ weights.T`, where `weights` passes on the rows in a range, and is lent room for them.
///
/// The library packs its right operand but reads the left in place, so this computes the transpose.
pub fn by_weight_rows(
    results: &mut [MaybeUninit<f32>],
    x: Matrix,
    alpha: f32,
    weights: impl Fn(Range<usize>, &mut Vec<f32>, &mut dyn FnMut(Matrix)) + Sync,
) {
    let outputs = results.len() / x.rows();
    let results = Scattered::new(results);
    let packed: Vec<_> =
        tiles(x.rows(), TILE_COLUMNS).map(|rows| (rows.clone(), pack(x.slice(rows).transposed()))).collect();
    tiles(outputs, TILE_ROWS).for_each_init(<[Vec<f32>; 2]>::default, |[room, scratch], columns| {
        weights(columns.clone(), room, &mut |weights| {
            for (rows, x) in &packed {
                let product = multiply(scratch, weights, GemmInputB::Packed(x), alpha);
                for (index, row) in rows.clone().enumerate() {
                    // SAFETY: each task has columns of its own, and takes each row once.
                    let run = unsafe { results.run(row * outputs + columns.start, columns.len()) };
                    write(run, product.chunks_exact(rows.len()).map(|column| column[index]));
                }
            }
        });
    });
}

/// `alpha * x @ weights + bias`, a strip of columns at a time.
fn by_weight_columns(results: &mut [MaybeUninit<f32>], [x, weights]: [Matrix; 2], alpha: f32, bias: &[f32]) {
    let outputs = weights.cols();
    let results = Scattered::new(results);
    tiles(outputs, STRIP_COLUMNS).for_each(|columns| {
        let strip = pack(weights.slice((.., columns.clone())));
        let bias = &bias[columns.clone()];
        tiles(x.rows(), TILE_ROWS).for_each_init(Vec::new, |scratch, rows| {
            let product = multiply(scratch, x.slice(rows.clone()), GemmInputB::Packed(&strip), alpha);
            vectorized!(for (row, product) in rows.zip(product.chunks(columns.len())) {
                // SAFETY: one task has each row of each strip.
                let run = unsafe { results.run(row * outputs + columns.start, columns.len()) };
                write(run, product.iter().zip(bias).map(|(product, bias)| product + bias));
            });
        });
    });
}

/// The panels that hold a right operand's columns, if it has been packed.
pub fn panels_of(matrix: &Array) -> Option<Array> {
    let (by_output, order) = matrix.untransposed();
    order.filter(|order| order.len() == 2).and_then(|_| panels::floats::panels_of(by_output))
}

/// `alpha * a @ b`, plus an addend times its factor.
pub fn matmul(a: &Array, b: &Array, alpha: f32, addend: Option<(&Array, f32)>) -> Option<Result<Array>> {
    let addend = addend.filter(|&(_, beta)| beta != 0.0);
    if let Some(panels) = panels_of(b) {
        let multiply = || {
            let mut sums = panels::floats::product(a, &panels, b.dim(1)?)?.scale(alpha)?;
            if let Some((addend, beta)) = addend {
                sums = sums.add(addend.widen()?.scale(beta)?)?;
            }
            sums.cast(a.dtype())
        };
        return Some(counters::as_one_kernel(multiply));
    }
    let (addend, beta) = addend.unwrap_or((b, 0.0));
    if b.rank() != 2 || [a, b, addend].iter().any(|operand| operand.dtype() != DType::F32) {
        return None;
    }
    let dims = [&a.shape()[..a.rank() - 1], &b.shape()[1..]].concat();
    // Transposed weights are read in place, and have the rows of `a` packed instead.
    let room = if b.lineage().transpose_of.is_some() { reserve(a.size()) } else { reserve_copy(a) };
    if let Err(error) = room.and_then(|()| size::fits_in_memory(b.nbytes())) {
        return Some(Err(error));
    }
    Some(floats(&[a, b, addend], &dims.clone(), move |inputs, results| {
        let [a, b, addend] = [0, 1, 2].map(|index| View::<f32>::of(&inputs[index]));
        let [mut room_a, mut room_b] = <[Cow<[f32]>; 2]>::default();
        let a = a.matrix(&mut room_a);
        let b = b.matrix(&mut room_b);
        let is_bias = beta != 0.0 && inputs[2].dims == [b.cols() as i64];
        if b.row_stride() == 1 && (8..b.cols()).contains(&a.rows()) {
            by_weight_rows(results, a, alpha, |rows, _, multiply| multiply(b.transposed().slice(rows)));
        } else if a.rows() <= TILE_ROWS || a.col_stride() != 1 || b.cols() <= STRIP_COLUMNS {
            multiply_into(results, a, GemmInputB::Unpacked(b), alpha);
        } else if is_bias {
            let bias = addend.into_dense().iter().map(|term| beta * term).collect_vec();
            return by_weight_columns(results, [a, b], alpha, &bias);
        } else {
            by_weight_columns(results, [a, b], alpha, &vec![-0.0; b.cols()]);
        }
        if beta != 0.0 {
            // SAFETY: every element was just written.
            let results = unsafe { &mut *(std::ptr::from_mut(results) as *mut [f32]) };
            let addend = addend.broadcast(&dims).merged();
            let width = b.cols();
            for_each_part(results, width, width, |first, results| {
                let mut scratch = Vec::new();
                for (row, results) in (first..).zip(results.chunks_mut(width)) {
                    let pairs = results.iter_mut().zip(addend.run(row * width, width, &mut scratch));
                    vectorized!(pairs.for_each(|(result, term)| *result += beta * term));
                }
            });
        }
    }))
}
