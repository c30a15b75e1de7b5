//! Products with weights that stay quantized, and with one matrix of a stack for each row.

use anyhow::{Result, ensure};

use super::packed_product::PackedWeights;
use crate::ir::shape::Span;
use crate::ir::{DType, Tensor};
use crate::mlx::array::layout::MOST_ROWS;
use crate::mlx::array::raw::ABSENT;
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::mlx::{Array, Indices, QuantizedMatrix};
use crate::sys::mlx::*;

impl QuantizedMatrix<'_> {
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
        let columns = self.columns()?;
        let groups = scales.dim(-1)?;
        let group = [32, 64, 128].into_iter().find(|group| groups * group == columns).unwrap_or(0);
        let fits = group > 0
            && words.size() > 0
            && x.dim(-1)? == columns
            && scales.shape() == biases.shape()
            && scales.shape()[..scales.rank() - 1] == words.shape()[..words.rank() - 1];
        ensure!(fits, "cannot multiply {x} by rows of {columns} weights with scales {scales}");
        Ok(group)
    }

    /// These weights, with scales and biases that may have been widened.
    fn packed<'a>(&'a self, scales: &'a Array, biases: &'a Array, group: i64) -> PackedWeights<'a> {
        PackedWeights {
            words: self.words,
            scales,
            biases: Some(biases),
            group,
            bits: self.bits,
            mode: c"affine",
        }
    }

    /// `x` times the transpose of the one matrix.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        x.by_rows(self.words.dim(-2)?, |x, _| self.apply_at_once(x))
    }

    fn apply_at_once(&self, x: &Array) -> Result<Array> {
        let group = self.group_for(x)?;
        if let Some(fast) = cpu::quantized_matmul(x, self, group)? {
            return Ok(fast);
        }
        Array::with_gpu_sums([x, self.scales, self.biases], |[x, scales, biases]| {
            self.packed(scales, biases, group).product(x)
        })
    }

    /// Like [`Array::matmul_gathered`], with the transposes of these matrices.
    pub fn apply_gathered(&self, x: &Array, picks: &Indices, sorted: bool) -> Result<Array> {
        let rows = x.dim(0)?;
        if picks.array().shape() == [rows] && Array::needs_batches(rows as usize) {
            return Array::in_batches(rows, |span| {
                self.apply_gathered(&x.slice_axis(0, span)?, &picks.slice_axis(0, span)?, sorted)
            });
        }
        let picks = picks.for_axis_of(self.words.dims::<3>()?[0])?;
        let group = self.group_for(x)?;
        if let Some(fast) = cpu::gathered_matmul(x, self, group, picks)? {
            return Ok(fast);
        }
        let is_ragged = self.columns()? % 64 != 0 || self.words.dim(-2)? > MOST_ROWS;
        let sorted = sorted && !quirks::SORTED_EXPERT_TILES.needs_detour(is_ragged);
        Array::with_gpu_sums([x, self.scales, self.biases], |[x, scales, biases]| {
            self.packed(scales, biases, group).gathered_product(x, picks, sorted)
        })
    }
}

impl Array {
    /// Multiplies each of our matrices by the one of `stack` that `picks` names; their leading axes broadcast.
    pub fn matmul_gathered(&self, stack: &Self, picks: &Indices, sorted: bool) -> Result<Self> {
        ensure!(stack.size() > 0 && self.dim(-1)? == stack.dim(-2)?, "cannot multiply {self} by {stack}");
        let picks = picks.raw_for(stack.dims::<3>()?[0])?;
        let sorted = sorted && !quirks::SORTED_EXPERT_COUNT.needs_detour(stack.dim(0)? > 1024);
        Self::with_gpu_sums([self, stack], |[x, stack]| {
            kernel!(mlx_gather_mm(x.raw(), stack.raw(), ABSENT, picks, sorted))
        })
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
        codes.slice_axis(-1, Span::new(0, count))
    }

    /// The reverse of [`Self::unpack_codes`], for rows that fill their bytes.
    pub fn pack_codes(&self, bits: i64) -> Result<Self> {
        let per_byte = 8 / bits;
        let len = self.dim(-1)? * bits / 8;
        let codes = |place| self.slice_axis(-1, Span { start: place, len, step: per_byte });
        (1..per_byte).try_fold(codes(0)?, |bytes, place| bytes.add(codes(place)?.mul(1 << (place * bits))?))
    }
}
