//! MLX's fused softmax and norms, with the same answers on the shapes and types that they lack.

use anyhow::Result;

use crate::ir::DType;
use crate::mlx::array::raw::ABSENT;
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Reduction};
use crate::sys::mlx::*;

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
        let gain = gain.map(Self::dense).transpose()?;
        let bias = bias.map(Self::dense).transpose()?;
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
}
