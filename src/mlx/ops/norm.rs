//! MLX's fused neural-network calls, with the same answers on the shapes and types that they lack.

use std::f64::consts::FRAC_1_SQRT_2;

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::ir::{DType, shape};
use crate::mlx::array::guard;
use crate::mlx::array::{ABSENT, narrow};
use crate::mlx::backend::attention::{self, Masking};
use crate::mlx::backend::cpu;
use crate::mlx::backend::device;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Reduction, formula};
use crate::sys::mlx::*;

/// Like `kernel!`, for the calls that only a GPU has a kernel for.
macro_rules! fast {
    ($function:ident($($argument:expr),* $(,)?)) => {
        Array::build(|result, stream| counters::expanding(|| call!($function(result, $($argument,)* stream))))
            .and_then(Array::launched)
    };
}

/// Which keys each query may see.
#[derive(Clone, Copy)]
pub enum Mask<'a> {
    None,
    /// The last query sees every key, and each earlier one sees one fewer.
    Causal,
    /// Booleans that keep a score, or floats that are added to it.
    Array(&'a Array),
}

impl Array {
    pub fn softmax(&self, axis: i64) -> Result<Self> {
        let index = self.axis(axis)?;
        if self.size() == 0 {
            return Ok(self.clone());
        }
        if self.dtype() == DType::F64 {
            let weights = self.sub(self.reduce(Reduction::Max, &[axis], true)?)?.exp()?;
            return weights.div(weights.reduce(Reduction::Sum, &[axis], true)?);
        }
        // Only the last axis has a fused kernel.
        let last = self.move_axis(axis, -1)?;
        cpu::softmax(&last)?
            .map_or_else(|| kernel!(mlx_softmax_axis(last.raw(), -1, true)), Ok)?
            .move_axis(-1, index as i64)
    }

    /// Normalizes the last axis. `gain` and `bias` are vectors of its size.
    pub fn layer_norm(&self, gain: Option<&Self>, bias: Option<&Self>, epsilon: f32) -> Result<Self> {
        if self.size() == 0 {
            return Ok(self.clone());
        }
        if self.dtype() == DType::F64 {
            let centered = self.sub(self.reduce(Reduction::Mean, &[-1], true)?)?;
            let variance = centered.square()?.reduce(Reduction::Mean, &[-1], true)?;
            return centered.div(variance.add(epsilon)?.sqrt()?)?.affine(gain, bias);
        }
        if let Some(fast) = cpu::layer_norm(self, gain, bias, epsilon)? {
            return Ok(fast);
        }
        if quirks::SPELLED_OUT_CALLS.is_present() {
            // The CPU composes it of plain operations, in float32.
            counters::allocates(self.size() * 4);
        }
        // A GPU steps through them by one stride, which some of its kernels take to be one.
        let (gain, bias) = (gain.map(Self::dense).transpose()?, bias.map(Self::dense).transpose()?);
        fast!(mlx_fast_layer_norm(
            self.raw(),
            gain.as_ref().map_or(ABSENT, Self::raw),
            bias.as_ref().map_or(ABSENT, Self::raw),
            epsilon
        ))
    }

    /// `self * gain + bias`, leaving out what is absent.
    pub fn affine(&self, gain: Option<&Self>, bias: Option<&Self>) -> Result<Self> {
        let scaled = gain.map_or_else(|| Ok(self.clone()), |gain| self.mul(gain))?;
        bias.map_or_else(|| Ok(scaled.clone()), |bias| scaled.add(bias))
    }

    pub fn gelu(&self) -> Result<Self> {
        if let Some(fast) = cpu::gelu(self)? {
            return Ok(fast);
        }
        let x = self;
        formula!(|x| x.mul(FRAC_1_SQRT_2)?.erf()?.add(1)?.mul(0.5)?.mul(x))
    }

    /// `silu(self) * value`, with operands that broadcast.
    pub fn gated_silu(&self, value: &Self) -> Result<Self> {
        let gate = self;
        cpu::gated_silu(gate, value)?
            .map_or_else(|| formula!(|gate, value| gate.sigmoid()?.mul(gate)?.mul(value)), Ok)
    }

    pub fn leaky_relu(&self, alpha: f32) -> Result<Self> {
        let x = self;
        cpu::leaky_relu(x, alpha)?
            .map_or_else(|| formula!(|x, alpha| x.mul(alpha)?.keep_where(&x.less(0)?, x)), Ok)
    }

    /// Divides the last axis by its root mean square. `gain` is a vector of its size.
    pub fn rms_norm(&self, gain: Option<&Self>, epsilon: f32) -> Result<Self> {
        if self.size() == 0 {
            return Ok(self.clone());
        }
        if self.dtype() == DType::F64 {
            let mean_square = self.square()?.reduce(Reduction::Mean, &[-1], true)?;
            return self.div(mean_square.add(epsilon)?.sqrt()?)?.affine(gain, None);
        }
        if let Some(fast) = cpu::rms_norm(self, gain, epsilon)? {
            return Ok(fast);
        }
        let gain = gain.map(Self::dense).transpose()?;
        fast!(mlx_fast_rms_norm(self.raw(), gain.as_ref().map_or(ABSENT, Self::raw), epsilon))
    }

    /// Rotates pairs of `[batch, heads, length, size]`, each by its position over one of `periods`.
    /// `first` holds the first position, for all of the batch or for each entry.
    pub fn rope(&self, periods: &Self, interleaved: bool, first: &Self) -> Result<Self> {
        let (dims, no_base) =
            (narrow(2 * periods.dim(0)?)?, mlx_optional_float { value: 0.0, has_value: false });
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
        Self::summing_in_float32([x], |[x]| {
            if let Some(fast) = cpu::rope(x, periods, interleaved, first)? {
                return Ok(fast);
            }
            fast!(mlx_fast_rope_dynamic(x.raw(), dims, interleaved, no_base, 1.0, first.raw(), periods.raw()))
        })
    }

    /// One kernel that Metal runs with float32 sums. The CPU's would round each step to half precision.
    pub(in crate::mlx) fn summing_in_float32<const N: usize>(
        operands: [&Self; N],
        f: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        if operands[0].dtype().is_half() && quirks::SERIAL_SUMS.is_present() {
            return counters::as_one_kernel(|| device::beneath(|| Self::widened(operands, f)));
        }
        f(operands)
    }

    fn widened<const N: usize>(
        operands: [&Self; N],
        f: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        let wide: Vec<_> = operands.iter().map(|operand| operand.widen()).try_collect()?;
        f(std::array::from_fn(|index| &wide[index]))?.cast(operands[0].dtype())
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
        let ([batch, heads, queries, _], [_, _, length, _]) = (self.dims()?, keys.dims()?);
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
            guard::fits_in_memory(scores)?;
            counters::allocates(scores);
        }
        let (mode, array) = match mask {
            Mask::None => (c"", ABSENT),
            Mask::Causal => (c"causal", ABSENT),
            Mask::Array(array) => (c"array", array.raw()),
        };
        let attend = |[q, k, v]: [&Self; 3]| {
            let (mode, sinks) = (mode.as_ptr(), sinks.map_or(ABSENT, Self::raw));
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
            Self::summing_in_float32([self, &keys.aligned()?, &values.aligned()?], attend)
        } else if has_fused_kernel {
            Self::summing_in_float32([self, keys, values], attend)
        } else {
            // On every device those scores would have the queries' type, and could overflow it.
            Self::widened([self, keys, values], attend)
        }
    }
}
