//! MLX's two products with weights that are packed into words, whatever their codes stand for.

use std::ffi::{CStr, c_int};

use anyhow::Result;

use crate::mlx::Array;
use crate::mlx::array::raw::{ABSENT, narrow};
use crate::sys::mlx::*;

/// The operands as MLX takes them. The caller has checked that they fit each other.
pub(super) struct PackedWeights<'a> {
    pub words: &'a Array,
    pub scales: &'a Array,
    pub biases: Option<&'a Array>,
    pub group: i64,
    pub bits: i64,
    pub mode: &'static CStr,
}

fn given(value: i64) -> Result<mlx_optional_int> {
    Ok(mlx_optional_int { value: narrow(value)? as c_int, has_value: true })
}

impl PackedWeights<'_> {
    /// `x` times the transpose of the one matrix.
    pub fn product(&self, x: &Array) -> Result<Array> {
        let group = given(self.group)?;
        let bits = given(self.bits)?;
        kernel!(mlx_quantized_matmul(
            x.raw(),
            self.words.raw(),
            self.scales.raw(),
            self.biases.map_or(ABSENT, Array::raw),
            true,
            group,
            bits,
            self.mode.as_ptr()
        ))
    }

    /// Each matrix of `x` times the transpose of the one that `picks` names.
    pub fn gathered_product(&self, x: &Array, picks: &Array, sorted: bool) -> Result<Array> {
        let group = given(self.group)?;
        let bits = given(self.bits)?;
        kernel!(mlx_gather_qmm(
            x.raw(),
            self.words.raw(),
            self.scales.raw(),
            self.biases.map_or(ABSENT, Array::raw),
            ABSENT,
            picks.raw(),
            true,
            group,
            bits,
            self.mode.as_ptr(),
            sorted
        ))
    }
}
