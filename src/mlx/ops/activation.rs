//! The activations that the CPU has kernels of ours for. A GPU fuses their formulas.

use crate::mlx::backend::cpu;
use crate::mlx::{Array, formula};
use anyhow::Result;
use std::f64::consts::FRAC_1_SQRT_2;

impl Array {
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
}
