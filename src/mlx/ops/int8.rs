//! Exact products of 8-bit integers, on the float kernels that are all that MLX has.
//!
//! An element less its zero point has at most eight significant bits, so it survives TF32 and every
//! other reduced input precision. Sums stay exact in float32 up to 2^24, so they are cut into blocks
//! that cannot pass that, and the blocks are added as int32.

use anyhow::{Result, ensure};

use super::matmul::FEWEST_ROWS;
use crate::ir::shape::{self, Span};
use crate::ir::{DType, Tensor};
use crate::mlx::backend::quirks;
use crate::mlx::{Array, Cost, Reduction, Window, fused};

/// 8-bit integers that stand for their distance from `zero`, which broadcasts to them.
pub struct Offset {
    values: Array,
    zero: Option<Array>,
}

impl Offset {
    pub fn new(values: &Array, zero: Option<&Array>) -> Result<Self> {
        ensure!(matches!(values.dtype(), DType::U8 | DType::I8), "{values} is not 8-bit");
        let zero = zero.filter(|zero| zero.size() != 1 || !zero.is_known_to(|value| value == 0));
        let zero = zero.map(Array::scalar_if_single).transpose()?;
        if let Some(zero) = &zero {
            let fits =
                shape::broadcast(values.shape(), zero.shape()).is_ok_and(|all| *all == *values.shape());
            ensure!(fits && zero.dtype() == values.dtype(), "the zero point {zero} does not fit {values}");
        }
        Ok(Self { values: values.clone(), zero })
    }

    pub fn values(&self) -> &Array {
        &self.values
    }

    /// The values and their zero point as uint8, for which signed ones move up by 128.
    pub(super) fn unsigned(&self) -> Result<(Array, Array)> {
        let zero = self.zero.clone().map_or_else(|| Array::scalar(self.values.dtype(), 0), Ok)?;
        if self.values.dtype() == DType::U8 {
            return Ok((self.values.clone(), zero));
        }
        let moved = |x: &Array| x.cast(DType::F32)?.add(128)?.cast(DType::U8);
        Ok((moved(&self.values)?, moved(&zero)?))
    }

    /// The distances in float32.
    pub fn floats(&self) -> Result<Array> {
        match &self.zero {
            Some(zero) => fused([&self.values, zero], |x| x[0].cast(DType::F32)?.sub(&x[1])),
            None => self.values.cast(DType::F32),
        }
    }

    /// The distances times a float32 `scale`.
    pub fn scaled(&self, scale: &Array) -> Result<Array> {
        match &self.zero {
            Some(zero) => {
                fused([&self.values, zero, scale], |x| x[0].cast(DType::F32)?.sub(&x[1])?.mul(&x[2]))
            }
            None => fused([&self.values, scale], |x| x[0].cast(DType::F32)?.mul(&x[1])),
        }
    }

    /// The longest rows that [`Self::matmul_by_digits`] takes, with digits of one bit.
    pub const MOST_DIGIT_TERMS: i64 = (1 << 24) / (256 * 2);

    /// An int32 product with 8-bit weights, which `multiply` computes in float32 and cannot cut into blocks.
    /// We are split into digits that are small enough for exact sums, and all go through it as one batch.
    pub fn matmul_by_digits(&self, multiply: impl Fn(&Array) -> Result<Array>) -> Result<Array> {
        let terms = self.values.dim(-1)?;
        ensure!((1..=Self::MOST_DIGIT_TERMS).contains(&terms), "sums of {terms} terms cannot be exact");
        let largest_digit = (1 << 24) / (256 * terms);
        if largest_digit >= self.reach() {
            return multiply(&self.floats()?)?.cast(DType::I32);
        }
        let bits = largest_digit.ilog2();
        let count = 8u32.div_ceil(bits);
        let dims = [vec![count.into()], vec![1; self.values.rank()]].concat();
        let places = Tensor::new(DType::I32, &dims, (0..count).map(|digit| 1i64 << (digit * bits)))?;
        let places = Array::from_tensor(&places)?;
        let base = Array::scalar(DType::F32, 1i64 << bits)?;
        let zero = self.zero.clone().map_or_else(|| Array::scalar(self.values.dtype(), 0), Ok)?;
        let digits = fused([&self.values, &zero, &places, &base], |x| {
            let distance = x[0].cast(DType::F32)?.sub(&x[1])?;
            let shifted = distance.abs()?.div(&x[2])?.floor()?;
            shifted.sub(shifted.div(&x[3])?.floor()?.mul(&x[3])?)?.mul(distance.sign()?)
        })?;
        let parts = fused([&multiply(&digits)?, &places], |x| x[0].cast(DType::I32)?.mul(&x[1]))?;
        parts.reduce(Reduction::Sum, &[0], false)
    }

    /// A bound on the distances.
    fn reach(&self) -> i64 {
        let middle = if self.values.dtype() == DType::I8 { 0 } else { 128 };
        let centered = |zero: &Array| zero.is_known_to(|value| value == middle);
        if self.zero.as_ref().map_or(middle == 0, centered) { 128 } else { 256 }
    }

    /// How many products of ours and `other`'s elements float32 is sure to add exactly.
    fn exact_terms(&self, other: &Self) -> i64 {
        (1 << 24) / (self.reach() * other.reach())
    }

    /// NumPy's `matmul`, in int32.
    pub fn matmul(&self, other: &Self) -> Result<Array> {
        let a = &self.values;
        let b = &other.values;
        let inner = if b.rank() == 1 { 0 } else { -2 };
        ensure!(a.rank() > 0 && b.rank() > 0 && a.dim(-1)? == b.dim(inner)?, "cannot multiply {a} by {b}");
        let terms = a.dim(-1)?;
        let block = self.exact_terms(other);
        let a = self.floats()?;
        let b = other.floats()?;
        let part = |start: i64| {
            let span = Span::new(start, block.min(terms - start));
            a.slice_axis(-1, span)?.matmul(&b.slice_axis(inner, span)?)
        };
        let mut starts = (block..terms).step_by(block as usize);
        starts.try_fold(part(0)?.cast(DType::I32)?, |sum, start| {
            fused([&sum, &part(start)?], |x| x[0].add(x[1].cast(DType::I32)?))
        })
    }

    /// Joins what `convolve` gives for pieces of a channels-last array, so that few patches exist at once.
    pub fn convolve_in_pieces(
        &self,
        windows: &[Window],
        weight_count: usize,
        convolve: impl Fn(&Self, &[Window]) -> Result<Array>,
    ) -> Result<Array> {
        let x = &self.values;
        ensure!(self.zero.as_ref().is_none_or(|zero| zero.rank() == 0), "{x} has more than one zero point");
        let patch = windows.iter().fold(x.dim(-1)?, |count, window| count.saturating_mul(window.size));
        // A patch exists as bytes, and as floats before and after its zero point is taken off.
        let scratch_bytes = (patch as u64).saturating_mul(1 + 4 + 4);
        let cost = Cost { scratch_bytes, operations: 2 * weight_count as u64, fewest: FEWEST_ROWS };
        x.over_windows(windows, cost, |piece| {
            convolve(&Self { values: piece.of(x)?, zero: self.zero.clone() }, &piece.windows)
        })
    }

    /// `[batch, positions..., patch]` for a channels-last array with one zero point, which is its padding.
    pub fn patches(&self, windows: &[Window]) -> Result<Self> {
        let x = &self.values;
        let fill = self.zero.clone().map_or_else(|| Array::scalar(x.dtype(), 0), Ok)?;
        let values = x.windows(windows, fill)?.flatten_from(1 + windows.len() as i64)?;
        Ok(Self { values, zero: self.zero.clone() })
    }

    /// [`Array::conv`], in int32. Our zero point is a scalar, and the weights' may be one per output.
    pub fn conv(&self, weights: &Self, windows: &[Window], groups: i64) -> Result<Array> {
        self.convolve_in_pieces(windows, weights.values.size(), |piece, windows| {
            piece.conv_at_once(weights, windows, groups)
        })
    }

    fn conv_at_once(&self, weights: &Self, windows: &[Window], groups: i64) -> Result<Array> {
        let x = &self.values;
        let kernels = &weights.values;
        let dims = x.conv_shape(kernels, windows, groups)?;
        if x.size() == 0 || kernels.size() == 0 {
            return Array::full(&dims, DType::I32, 0);
        }
        let outputs = kernels.dim(0)?;
        let channels = kernels.dim(-1)?;
        let patch = kernels.size() as i64 / outputs;
        // MLX's dense convolutions may use Winograd's method, which rounds.
        let is_exact = channels == 1 && patch <= self.exact_terms(weights);
        if is_exact && !quirks::INEXACT_DEPTHWISE_CONV.needs_detour(true) {
            return self.floats()?.conv(&weights.floats()?, windows, groups)?.cast(DType::I32);
        }
        let fill = self.zero.clone().map_or_else(|| Array::scalar(x.dtype(), 0), Ok)?;
        let (rows, columns) = x.unfolded(kernels, windows, groups, fill)?;
        let per_column = |zero: &Array| zero.reshape(&[if zero.rank() == 0 { 1 } else { groups }, 1, -1]);
        let zero = weights.zero.as_ref().map(per_column).transpose()?;
        let product = Self::new(&rows, self.zero.as_ref())?.matmul(&Self::new(&columns, zero.as_ref())?)?;
        product.move_axis(0, 1)?.reshape(&dims)
    }
}

impl Array {
    /// One element as a scalar, so that broadcasting it adds no axis. Other arrays stay as they are.
    pub fn scalar_if_single(&self) -> Result<Self> {
        if self.size() == 1 { self.reshape(&[]) } else { Ok(self.clone()) }
    }
}
