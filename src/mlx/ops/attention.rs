//! MLX's fused attention and rotary embedding.

use crate::ir::{DType, shape};
use crate::mlx::array::raw::{ABSENT, narrow};
use crate::mlx::array::size;
use crate::mlx::backend::attention::{self, Masking};
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Mask, fused};
use crate::sys::mlx::*;
use anyhow::{Result, ensure};

/// Masks at or below this are halved by [`Array::finite_mask`].
pub const LOWEST_MASK: f32 = -2e38;

impl Array {
    /// This mask with room below its lowest values, which is what exports hide keys with.
    pub fn finite_mask(&self) -> Result<Self> {
        if !quirks::MASK_OVERFLOW.needs_detour(true) {
            return Ok(self.clone());
        }
        fused([self], |mask| mask[0].keep_where(&mask[0].greater(LOWEST_MASK)?, mask[0].mul(0.5)?))
    }

    /// Rotates pairs of `[batch, heads, length, size]`, each by its position over one of `periods`.
    /// `first` holds the first position, for all of the batch or for each entry.
    pub fn rope(&self, periods: &Self, interleaved: bool, first: &Self) -> Result<Self> {
        let dims = narrow(2 * periods.dim(0)?)?;
        let no_base = mlx_optional_float { value: 0.0, has_value: false };
        let batch = self.dim(0)?;
        let fits = first.rank() == 0 || first.shape() == [1] || first.shape() == [batch];
        ensure!(fits, "the positions {first} do not fit {self}");
        let is_vector_of_one = first.shape() == [1];
        let first = if quirks::ROPE_OFFSET_OVERRUN.needs_detour(is_vector_of_one) {
            &first.reshape(&[])?
        } else {
            first
        };
        let x = if quirks::ROPE_KEEPS_STRIDES.needs_detour(true) { &self.dense()? } else { self };
        Self::with_gpu_sums([x], |[x]| {
            if let Some(fast) = cpu::rope(x, periods, interleaved, first)? {
                return Ok(fast);
            }
            fast!(mlx_fast_rope_dynamic(x.raw(), dims, interleaved, no_base, 1.0, first.raw(), periods.raw()))
        })
    }

    /// Attention of these queries, `[batch, heads, length, size]` like the keys and values, which may
    /// have fewer heads. Not for float64 or empty operands.
    pub fn attend(&self, keys: &Self, values: &Self, scale: f32, mask: Mask) -> Result<Self> {
        self.attend_with_sinks(keys, values, scale, mask, None)
    }

    /// `sinks` holds one more score for each head, which takes its share of the weight and has no value.
    pub fn attend_with_sinks(
        &self,
        keys: &Self,
        values: &Self,
        scale: f32,
        mask: Mask,
        sinks: Option<&Self>,
    ) -> Result<Self> {
        let [batch, heads, queries, _] = self.dims()?;
        let [_, _, length, _] = keys.dims()?;
        let usable = [self, keys, values].iter().all(|part| part.size() > 0 && part.dtype() != DType::F64);
        ensure!(usable && values.dims::<4>()?[2] == length, "cannot attend {self} to {keys} and {values}");
        if let Some(fast) = cpu::attend([self, keys, values], scale, mask, sinks)? {
            return Ok(fast);
        }
        let masking =
            Masking { is_causal: matches!(mask, Mask::Causal), has_array: matches!(mask, Mask::Array(_)) };
        let has_fused_kernel = attention::has_fused_kernel([self, keys, values], masking)?;
        if quirks::SPELLED_OUT_CALLS.is_present() || !has_fused_kernel {
            // Without a fused kernel, MLX holds every score at once.
            let scores = shape::element_count(&[batch, heads, queries, length, 4])?;
            size::fits_in_memory(scores)?;
            counters::allocates(scores);
        }
        let (mode, array) = match mask {
            Mask::None => (c"", ABSENT),
            Mask::Causal => (c"causal", ABSENT),
            Mask::Array(array) => (c"array", array.raw()),
        };
        let attend = |[q, k, v]: [&Self; 3]| {
            let mode = mode.as_ptr();
            let sinks = sinks.map_or(ABSENT, Self::raw);
            fast!(mlx_fast_scaled_dot_product_attention(
                q.raw(),
                k.raw(),
                v.raw(),
                scale,
                mode,
                array,
                sinks,
                false
            ))
        };
        let is_long_half_step = has_fused_kernel && queries == 1 && length >= 256 && self.dtype().is_half();
        if quirks::ATTENTION_CACHE_WINDOW.needs_detour(is_long_half_step) {
            Self::with_gpu_sums([self, &keys.aligned()?, &values.aligned()?], attend)
        } else if has_fused_kernel {
            Self::with_gpu_sums([self, keys, values], attend)
        } else {
            // On every device those scores would have the queries' type, and could overflow it.
            Self::in_float32([self, keys, values], |[q, k, v]| match mask {
                _ if sinks.is_some() || k.shape()[1] != heads => attend([q, k, v]),
                Mask::None => q.attend_by_products(k, v, scale, None),
                Mask::Array(mask) if mask.dtype().is_float() => q.attend_by_products(k, v, scale, Some(mask)),
                _ => attend([q, k, v]),
            })
        }
    }

    /// Attention as MLX would spell it out, less the kernel in which it scales the queries.
    fn attend_by_products(
        &self,
        keys: &Self,
        values: &Self,
        scale: f32,
        mask: Option<&Self>,
    ) -> Result<Self> {
        counters::as_one_kernel(|| {
            let weights =
                || self.matmul_scaled(&keys.matrix_transpose()?, scale)?.affine(None, mask)?.softmax(-1);
            // The caller has accounted for the scores.
            counters::unallocated(weights)?.matmul(values)
        })
    }
}
