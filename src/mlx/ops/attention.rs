//! MLX's fused attention and rotary embedding.

use itertools::Itertools;

use super::matmul::FEWEST_ROWS;
use crate::ir::shape::{self, Span};
use crate::ir::{DType, Tensor};
use crate::mlx::array::raw::{ABSENT, narrow};
use crate::mlx::array::size;
use crate::mlx::backend::attention;
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Cost, Mask, fused};
use crate::sys::mlx::*;
use anyhow::{Result, ensure};

/// Masks at or below this are halved by [`Array::finite_mask`].
pub const LOWEST_MASK: f32 = -2e38;

/// What a score's exponential and its share of the sums cost, in multiplications.
const SOFTMAX_OPERATIONS: u64 = 64;

impl Array {
    /// This mask with room below its lowest values, which is what exports hide keys with.
    pub fn finite_mask(&self) -> Result<Self> {
        if !quirks::MASK_OVERFLOW.needs_detour(true) {
            return Ok(self.clone());
        }
        fused([self], |mask| mask[0].keep_where(&mask[0].greater(LOWEST_MASK)?, mask[0].mul(0.5)?))
    }

    /// First positions for [`Self::rope`]. Where all are one, every layer of a run gets the same array.
    pub fn offsets(firsts: &[i64]) -> Result<Self> {
        match firsts.iter().all_equal_value() {
            Ok(&first) => Self::scalar(DType::I32, first),
            Err(_) => Self::from_tensor(&Tensor::vector(DType::I32, firsts.iter().copied())),
        }
    }

    /// Whether a boolean mask hides a key from [`Self::attend`] even if its score is NaN or infinite.
    pub fn boolean_masks_replace_scores() -> bool {
        !quirks::ADDED_BOOLEAN_MASK.needs_detour(true)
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

    /// Rotates our first `width` elements by cosines and sines of `[batch or 1, length, at least width / 2]`.
    pub fn rotate(&self, [cosines, sines]: [&Self; 2], width: i64, interleaved: bool) -> Result<Self> {
        let [batch, heads, length, size] = self.dims()?;
        let [entries, count, columns] = cosines.dims()?;
        let pairs = width / 2;
        ensure!(
            [1, batch].contains(&entries) && count == length && width <= size.min(2 * columns),
            "the tables {cosines} do not fit {batch} sequences of {length}"
        );
        if let Some(fast) = cpu::rotate(self, [cosines, sines], pairs, interleaved)? {
            return Ok(fast);
        }
        // An axis for the two members of a pair lets one kernel write both.
        let (dims, axis) = if interleaved { ([pairs, 2], -1) } else { ([2, pairs], -2) };
        let paired =
            self.slice_axis(3, Span::new(0, width))?.reshape(&[batch, heads, length, dims[0], dims[1]])?;
        let table = |table: &Self| table.slice_axis(2, Span::new(0, pairs))?.unsqueeze(1)?.unsqueeze(axis);
        let is_first = Tensor::new(DType::Bool, if interleaved { &[2] } else { &[2, 1] }, [true, false])?;
        let first = paired.slice_axis(axis, Span::new(0, 1))?;
        let second = paired.slice_axis(axis, Span::new(1, 1))?;
        let operands = [&first, &second, &table(cosines)?, &table(sines)?, &Self::from_tensor(&is_first)?];
        let rotated = fused(operands, |x| {
            let first = x[0].widen()?;
            let second = x[1].widen()?;
            let cosine = &x[2];
            let sine = &x[3];
            let real = first.mul(cosine)?.sub(second.mul(sine)?)?;
            let imaginary = first.mul(sine)?.add(second.mul(cosine)?)?;
            real.keep_where(&x[4], imaginary)?.cast(x[0].dtype())
        })?;
        Self::concat(&[&rotated.flatten_from(3)?, &self.slice_axis(3, Span::new(width, size - width))?], 3)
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
        let [batch, heads, queries, size] = self.dims()?;
        let [_, _, length, _] = keys.dims()?;
        let usable = [self, keys, values].iter().all(|part| part.size() > 0 && part.dtype() != DType::F64);
        ensure!(usable && values.dims::<4>()?[2] == length, "cannot attend {self} to {keys} and {values}");
        let is_causal = matches!(mask, Mask::Causal);
        let holds_scores = !cpu::attends()
            && (quirks::SPELLED_OUT_CALLS.is_present()
                || !attention::has_fused_kernel([self, keys, values], mask)?);
        let scores = shape::element_count(&[batch, heads, length])?;
        let cost = Cost {
            scratch_bytes: if holds_scores { 8 * scores as u64 } else { 0 },
            operations: (scores as u64)
                .saturating_mul(2 * (size + values.dim(3)?) as u64 + SOFTMAX_OPERATIONS),
            fewest: FEWEST_ROWS,
        };
        if is_causal && queries > length {
            return self.attend_at_once(keys, values, scale, mask, sinks);
        }
        // Heads go apart first, since each piece of the queries has to read all of its keys again.
        let key_heads = keys.dim(1)?;
        ensure!(
            heads % key_heads == 0 && values.dim(1)? == key_heads,
            "cannot attend {self} to {keys} and {values}"
        );
        let sharing = heads / key_heads;
        let of_one_head = Cost {
            scratch_bytes: cost.scratch_bytes / key_heads as u64,
            operations: cost.operations / key_heads as u64,
            ..cost
        };
        Self::in_pieces(key_heads, of_one_head.times(queries), 1, |of_keys| {
            let of_queries = Span::new(of_keys.start * sharing, of_keys.len * sharing);
            let cost = Cost { fewest: cost.fewest, ..of_one_head.times(of_keys.len) };
            Self::in_pieces(queries, cost, 2, |rows| {
                counters::performs(cost.operations as usize, rows.len as usize);
                if of_keys.len == key_heads && rows.len == queries {
                    return self.attend_at_once(keys, values, scale, mask, sinks);
                }
                let unseen = if is_causal { queries - rows.start - rows.len } else { 0 };
                let in_sight = |x: &Self| x.slice_axis(2, Span::new(0, length - unseen));
                let narrowed =
                    |x: Self, axis, span| if x.dim(axis)? == 1 { Ok(x) } else { x.slice_axis(axis, span) };
                let part = |x: &Self| narrowed(narrowed(x.with_rank(4)?, 1, of_queries)?, 2, rows);
                let array = if let Mask::Array(array) = mask { Some(part(array)?) } else { None };
                let mask = array.as_ref().map_or(mask, Mask::Array);
                let sinks = sinks.map(|sinks| sinks.slice_axis(0, of_queries)).transpose()?;
                part(self)?.attend_at_once(
                    &in_sight(&keys.slice_axis(1, of_keys)?)?,
                    &in_sight(&values.slice_axis(1, of_keys)?)?,
                    scale,
                    mask,
                    sinks.as_ref(),
                )
            })
        })
    }

    /// Linear attention of these queries, `[batch, heads, group, tokens, size]`, if the device has one kernel
    /// for it. The keys, the values and the two gates, of decays and of rates, have a group of one. Returns
    /// the outputs and the next state.
    pub fn attend_linearly(
        &self,
        [keys, values, state]: [&Self; 3],
        gates: [Option<&Self>; 2],
        scale: f32,
    ) -> Result<Option<(Self, Self)>> {
        let Some(rows) = cpu::attend_linearly([self, keys, values, state], gates, scale)? else {
            return Ok(None);
        };
        let count = self.size() as i64 / self.dim(4)?;
        let outputs =
            rows.slice_axis(0, Span::new(0, count))?.reshape(&self.shape_with(4, values.dim(4)?))?;
        let next = rows.slice_axis(0, Span::new(count, rows.dim(0)? - count))?.reshape(state.shape())?;
        Ok(Some((outputs, next)))
    }

    fn attend_at_once(
        &self,
        keys: &Self,
        values: &Self,
        scale: f32,
        mask: Mask,
        sinks: Option<&Self>,
    ) -> Result<Self> {
        let [batch, heads, queries, _] = self.dims()?;
        let length = keys.dim(2)?;
        if let Some(fast) = cpu::attend([self, keys, values], scale, mask, sinks)? {
            return Ok(fast);
        }
        let has_fused_kernel = attention::has_fused_kernel([self, keys, values], mask)?;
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
