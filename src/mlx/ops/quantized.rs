//! Products with weights that stay quantized, and with one matrix of a stack for each row.

use std::ffi::c_int;

use anyhow::{Result, ensure};

use crate::ir::shape::Span;
use crate::ir::{DType, Tensor};
use crate::mlx::Array;
use crate::mlx::array::layout::MOST_ROWS;
use crate::mlx::array::{ABSENT, narrow};
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::sys::mlx::*;

/// Matrices whose element is `code * scale + bias`, with a scale and a bias for each group in a row.
/// All three arrays are row-major, as CUDA has no kernel for others.
pub struct Quantized<'a> {
    /// uint32 `[.., rows, columns * bits / 32]`, with each word's first code in its low bits.
    pub words: &'a Array,
    /// `[.., rows, groups]`, for groups of 32, 64 or 128 columns.
    pub scales: &'a Array,
    pub biases: &'a Array,
    pub bits: i64,
}

fn given(value: i64) -> Result<mlx_optional_int> {
    Ok(mlx_optional_int { value: narrow(value)? as c_int, has_value: true })
}

impl Quantized<'_> {
    /// The columns in one of MLX's groups, for blocks of `size` with scales of `dtype`.
    pub fn group_size(size: i64, dtype: DType) -> i64 {
        let group = (1 << size.trailing_zeros()).min(128);
        if quirks::QUANTIZED_GROUP_LIMIT.needs_detour(group == 128 && dtype == DType::F32) {
            64
        } else {
            group
        }
    }

    pub fn columns(&self) -> Result<i64> {
        Ok(self.words.dim(-1)? * 32 / self.bits)
    }

    /// The group size, once it is sure that `x` can be multiplied. MLX finds some faults only later.
    fn group_for(&self, x: &Array) -> Result<i64> {
        let Self { words, scales, biases, .. } = self;
        let (columns, groups) = (self.columns()?, scales.dim(-1)?);
        let group = [32, 64, 128].into_iter().find(|group| groups * group == columns).unwrap_or(0);
        let fits = group > 0
            && words.size() > 0
            && x.dim(-1)? == columns
            && scales.shape() == biases.shape()
            && scales.shape()[..scales.rank() - 1] == words.shape()[..words.rank() - 1];
        ensure!(fits, "cannot multiply {x} by rows of {columns} weights with scales {scales}");
        Ok(group)
    }

    /// `x` times the transpose of the one matrix.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        let (group, words) = (self.group_for(x)?, self.words);
        if let Some(fast) = cpu::quantized_matmul(x, self, group)? {
            return Ok(fast);
        }
        Array::summing_in_float32([x, self.scales, self.biases], |[x, scales, biases]| {
            let (group, bits, mode) = (given(group)?, given(self.bits)?, c"affine".as_ptr());
            kernel!(mlx_quantized_matmul(
                x.raw(),
                words.raw(),
                scales.raw(),
                biases.raw(),
                true,
                group,
                bits,
                mode
            ))
        })
    }

    /// Like [`Array::matmul_gathered`], with the transposes of these matrices.
    pub fn apply_gathered(&self, x: &Array, picks: &Array, sorted: bool) -> Result<Array> {
        if picks.rank() == 1 && picks.dim(0)? == x.dim(0)? && Array::needs_batches(picks.size()) {
            return Array::in_batches([x, picks], |[x, picks]| self.apply_gathered(x, picks, sorted));
        }
        let is_ragged = self.columns()? % 64 != 0 || self.words.dim(-2)? > MOST_ROWS;
        let sorted = sorted && !quirks::SORTED_EXPERT_TILES.needs_detour(is_ragged);
        let (group, bits, mode) = (given(self.group_for(x)?)?, given(self.bits)?, c"affine".as_ptr());
        Array::summing_in_float32([x, self.scales, self.biases], |[x, scales, biases]| {
            let (words, scales, biases) = (self.words.raw(), scales.raw(), biases.raw());
            kernel!(mlx_gather_qmm(
                x.raw(),
                words,
                scales,
                biases,
                ABSENT,
                picks.raw(),
                true,
                group,
                bits,
                mode,
                sorted
            ))
        })
    }
}

impl Array {
    /// Multiplies each of our matrices by the one of `stack` that `picks` names; their leading axes
    /// broadcast. Nothing checks the picks, so they must come from [`Self::argsort`] over the stack.
    pub fn matmul_gathered(&self, stack: &Self, picks: &Self, sorted: bool) -> Result<Self> {
        ensure!(stack.size() > 0 && self.dim(-1)? == stack.dim(-2)?, "cannot multiply {self} by {stack}");
        let sorted = sorted && !quirks::SORTED_EXPERT_COUNT.needs_detour(stack.dim(0)? > 1024);
        Self::summing_in_float32([self, stack], |[x, stack]| {
            kernel!(mlx_gather_mm(x.raw(), stack.raw(), ABSENT, picks.raw(), sorted))
        })
    }

    /// Like [`Self::take`] on the first axis, for indices that a sort or a guard has put in range.
    pub fn take_unchecked(&self, indices: &Self) -> Result<Self> {
        kernel!(mlx_take_axis(self.raw(), indices.raw(), 0))
    }

    /// Like [`Self::take_along`] on the last axis, for indices from [`Self::argsort`].
    pub fn take_along_unchecked(&self, indices: &Self) -> Result<Self> {
        kernel!(mlx_take_along_axis(self.raw(), indices.raw(), -1))
    }

    /// What each of a byte's codes of `bits` is worth, from the low bits up.
    fn code_places(bits: i64) -> Result<Self> {
        Self::from_tensor(&Tensor::vector(DType::U8, (0..8 / bits).map(|place| 1 << (place * bits))))
    }

    /// The first `count` codes in each row of bytes, one a byte.
    pub fn unpack_codes(&self, bits: i64, count: i64) -> Result<Self> {
        let codes = match bits {
            8 => self.clone(),
            _ => self
                .unsqueeze(-1)?
                .div(Self::code_places(bits)?)?
                .bit_and((1 << bits) - 1)?
                .flatten_from(-2)?,
        };
        codes.part(-1, 0, count)
    }

    /// The reverse of [`Self::unpack_codes`], for rows that fill their bytes.
    pub fn pack_codes(&self, bits: i64) -> Result<Self> {
        let (per_byte, len) = (8 / bits, self.dim(-1)? * bits / 8);
        let codes = |place| self.slice_axis(-1, Span { start: place, len, step: per_byte });
        (1..per_byte).try_fold(codes(0)?, |bytes, place| bytes.add(codes(place)?.mul(1 << (place * bits))?))
    }
}
