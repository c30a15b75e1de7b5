//! Vectorized, threaded float32 kernels in place of the scalar ones in MLX's Linux build.
//!
//! The arithmetic is that of the `rten` crates, which choose instructions for the machine at run time.

pub mod attention;
pub mod conv;
pub mod elementwise;
pub mod matmul;
pub mod quantized;
pub mod reduce;
pub mod rows;
mod sgemm;
pub mod threads;
mod view;

use std::mem::MaybeUninit;

use anyhow::Result;
use itertools::Itertools;

use super::primitive::{Buffer, Input};
use crate::ir::DType;
use crate::mlx::Array;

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

/// Whether all are float32, or become so in [`widened`].
fn fit_float32<'a>(operands: impl IntoIterator<Item = &'a Array>) -> bool {
    operands.into_iter().all(|operand| operand.dtype() == DType::F32 || operand.dtype().is_half())
}

/// Computes in float32, and gives the result the first operand's type.
fn widened<const N: usize>(
    operands: [&Array; N],
    f: impl FnOnce([&Array; N]) -> Result<Array>,
) -> Result<Array> {
    let wide: Vec<_> = operands.iter().map(|operand| operand.widen()).try_collect()?;
    f(std::array::from_fn(|index| &wide[index]))?.cast(operands[0].dtype())
}

#[inline(always)]
fn write<T>(results: &mut [MaybeUninit<T>], values: impl IntoIterator<Item = T>) {
    for (result, value) in results.iter_mut().zip(values) {
        result.write(value);
    }
}
