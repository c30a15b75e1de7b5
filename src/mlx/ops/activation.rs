//! The activations that several operators share.

use crate::mlx::backend::cpu;
use crate::mlx::{Array, formula};
use anyhow::Result;
use std::f64::consts::FRAC_1_SQRT_2;

impl Array {
    pub fn gelu(&self) -> Result<Self> {
        let x = self;
        formula!(|x| match cpu::gelu(x)? {
            Some(fast) => Ok(fast),
            None => x.mul(FRAC_1_SQRT_2)?.erf()?.add(1)?.mul(0.5)?.mul(x),
        })
    }

    /// `silu(self) * value`, with operands that broadcast.
    pub fn gated_silu(&self, value: &Self) -> Result<Self> {
        let gate = self;
        formula!(|gate, value| gate.sigmoid()?.mul(gate)?.mul(value))
    }

    pub fn leaky_relu(&self, alpha: f32) -> Result<Self> {
        let x = self;
        formula!(|x, alpha| match cpu::leaky_relu(x, alpha)? {
            Some(fast) => Ok(fast),
            None => x.mul(alpha)?.keep_where(&x.less(0)?, x),
        })
    }
}
