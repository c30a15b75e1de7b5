//! The shapes for which each GPU has one attention kernel. MLX spells out the others.

use anyhow::Result;

use super::device::Backend;
use crate::mlx::runtime::state;
use crate::mlx::{Array, Mask};

/// Whether the GPU has one kernel for these queries, keys and values. The CPU goes by Metal's rules.
pub(in crate::mlx) fn has_fused_kernel([q, k, v]: [&Array; 3], mask: Mask) -> Result<bool> {
    let [_, heads, queries, size] = q.dims()?;
    let [_, key_heads, length, _] = k.dims()?;
    let value_size = v.dim(3)?;
    let is_among = |sizes: &[i64]| size == value_size && sizes.contains(&size);
    let causal_fits = !matches!(mask, Mask::Causal) || queries <= length;
    if state::device().builds_for() == Backend::Cuda {
        let suits_cudnn = |size: i64| size % 8 == 0 && size <= 128;
        let by_cudnn = q.dtype().is_half() && suits_cudnn(size) && suits_cudnn(value_size);
        let by_vector_kernel = queries < 4 && is_among(&[64, 96, 128]) && !matches!(mask, Mask::Array(_));
        return Ok(by_cudnn && queries > 1 && causal_fits || by_vector_kernel);
    }
    if queries <= 8 {
        let has_kernel = is_among(&[64, 96, 128, 256]) || (size == 192 && value_size == 128);
        return Ok(has_kernel && queries * (heads / key_heads) <= 32 && queries <= length);
    }
    Ok(is_among(&[64, 72, 80, 96, 128]) && causal_fits)
}
