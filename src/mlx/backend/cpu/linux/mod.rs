//! Vectorized, threaded float32 kernels in place of the scalar ones in MLX's Linux build.
//!
//! The arithmetic is that of the `rten` crates, which choose instructions for the machine at run time.

pub mod algebra;
pub mod attention;
pub mod copy;
mod folds;
pub mod formula;
pub mod gather;
pub mod linear_attention;
mod logic;
pub mod lookup;
pub mod matmul;
pub mod panels;
pub mod pool;
pub mod quantized;
mod quantized_row;
pub mod recurrent;
pub mod reduce;
pub mod resample;
pub mod rows;
mod sgemm;
pub mod sort;
pub mod threads;
mod tiles;
mod view;

use std::mem::MaybeUninit;

use anyhow::Result;

use super::primitive::{Buffer, Input};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::array::size;
use crate::mlx::runtime::counters;

/// A float32 array that `kernel` computes from operands of any strides.
fn floats(
    operands: &[&Array],
    dims: &[i64],
    kernel: impl Fn(&[Input], &mut [MaybeUninit<f32>]) + Send + Sync + 'static,
) -> Result<Array> {
    Array::on_cpu_strided(operands, dims, DType::F32, Buffer::Fresh, move |inputs, output| {
        kernel(inputs, output.elements())
    })
}

/// Accounts for a kernel's own float32 elements, since failing to allocate them would abort.
fn reserve(elements: usize) -> Result<()> {
    size::fits_in_memory(elements.saturating_mul(4))?;
    counters::allocates(elements * 4);
    Ok(())
}

/// Like [`reserve`], for an operand that the kernel copies unless it is row-major.
fn reserve_copy(operand: &Array) -> Result<()> {
    match operand.lineage().transpose_of {
        Some(_) => reserve(operand.size()),
        None => size::fits_in_memory(operand.size().saturating_mul(4)),
    }
}

/// Whether all are float32, or become so in [`Array::in_float32`].
fn fit_float32<'a>(operands: impl IntoIterator<Item = &'a Array>) -> bool {
    operands.into_iter().all(|operand| operand.dtype() == DType::F32 || operand.dtype().is_half())
}

#[inline(always)]
fn write<T>(results: &mut [MaybeUninit<T>], values: impl IntoIterator<Item = T>) {
    for (result, value) in results.iter_mut().zip(values) {
        result.write(value);
    }
}
