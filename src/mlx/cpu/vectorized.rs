//! Vectorized, threaded float32 kernels in place of the scalar ones in MLX's Linux build.

use anyhow::Result;
use rayon::prelude::*;
use rten_simd::SimdUnaryOp;

use crate::ir::DType;
use crate::mlx::{Array, Device};

/// Elements worth handing to another thread.
const CHUNK: usize = 1 << 15;

/// `None` where the stock kernel stays.
pub fn gelu(x: &Array) -> Result<Option<Array>> {
    if Device::current() != Device::Cpu || x.dtype() != DType::F32 {
        return Ok(None);
    }
    let gelu = Array::in_memory_order([x], |[x]| {
        Array::on_cpu(&[x], x.shape(), x.dtype(), |inputs, output| {
            let chunks = output.elements().par_chunks_mut(CHUNK).zip(inputs[0].elements().par_chunks(CHUNK));
            chunks.for_each(|(results, values)| _ = rten_vecmath::Gelu {}.map(values, results));
        })
    });
    gelu.map(Some)
}
