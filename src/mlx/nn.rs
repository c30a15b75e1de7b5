//! MLX's fused neural-network calls, with the same answers on the shapes and types that they lack.

use std::f64::consts::FRAC_1_SQRT_2;

use anyhow::{Result, ensure};

use super::array::ABSENT;
use super::{Array, Device, Reduction, cpu, formula, guard, tally};
use crate::ir::DType;
use crate::sys::mlx::*;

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
        kernel!(mlx_softmax_axis(last.raw(), -1, true))?.move_axis(-1, index as i64)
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
        if Device::current().evaluates_on_cpu() {
            // The CPU composes it of plain operations, in float32.
            tally::allocates(self.size() * 4);
        }
        kernel!(mlx_fast_layer_norm(
            self.raw(),
            gain.map_or(ABSENT, Self::raw),
            bias.map_or(ABSENT, Self::raw),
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

    /// Attention of these queries, `[batch, heads, length, size]` like the keys and values, which may
    /// have fewer heads. Not for float64 or empty operands.
    pub fn attend(&self, keys: &Self, values: &Self, scale: f32, mask: Mask) -> Result<Self> {
        let ([batch, heads, queries, size], [.., length, _]) = (self.dims()?, keys.dims::<4>()?);
        let usable = [self, keys, values].iter().all(|part| part.size() > 0 && part.dtype() != DType::F64);
        ensure!(usable && values.dims::<4>()?[2] == length, "cannot attend {self} to {keys} and {values}");
        if Device::current().evaluates_on_cpu() || !matches!(size, 64 | 80 | 96 | 128) {
            // Without a fused kernel, MLX holds every score at once.
            let scores = crate::ir::shape::element_count(&[
                batch,
                heads,
                queries,
                length,
                self.dtype().size() as i64,
            ])?;
            guard::fits_in_memory(scores)?;
            tally::allocates(scores);
        }
        let (mode, array) = match mask {
            Mask::None => (c"", ABSENT),
            Mask::Causal => (c"causal", ABSENT),
            Mask::Array(array) => (c"array", array.raw()),
        };
        kernel!(mlx_fast_scaled_dot_product_attention(
            self.raw(),
            keys.raw(),
            values.raw(),
            scale,
            mode.as_ptr(),
            array,
            ABSENT,
            false
        ))
    }
}
