//! Products with 4-bit and 8-bit float weights, in the formats that MLX has kernels for.

use std::ffi::CStr;

use anyhow::{Result, ensure};

use super::packed_product::PackedWeights;
use crate::mlx::array::layout::MOST_ROWS;
use crate::mlx::backend::quirks;
use crate::mlx::{Array, Indices};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinifloatFormat {
    /// float4e2m1, with a float8e8m0 scale for every 32.
    Mxfp4,
    /// float4e2m1, with a float8e4m3fn scale for every 16.
    Nvfp4,
    /// float8e4m3fn, with a float8e8m0 scale for every 32.
    Mxfp8,
}

impl MinifloatFormat {
    /// Rows are padded to a multiple of this many weights, which every kernel's tiles divide.
    pub const ROW_UNIT: i64 = 64;

    pub fn bits(self) -> i64 {
        if self == Self::Mxfp8 { 8 } else { 4 }
    }

    pub fn block(self) -> i64 {
        if self == Self::Nvfp4 { 16 } else { 32 }
    }

    fn mode(self) -> &'static CStr {
        match self {
            Self::Mxfp4 => c"mxfp4",
            Self::Nvfp4 => c"nvfp4",
            Self::Mxfp8 => c"mxfp8",
        }
    }
}

pub struct MinifloatMatrix<'a> {
    /// uint32, `[.., rows, columns * bits / 32]`.
    pub words: &'a Array,
    /// uint8, `[.., rows, columns / block]`.
    pub scales: &'a Array,
    pub format: MinifloatFormat,
}

impl MinifloatMatrix<'_> {
    /// `x` with zeros for the padding. It is widened, because the sums lack the weights' overall scale,
    /// and could overflow half precision.
    fn operand(&self, x: &Array) -> Result<Array> {
        let Self { words, scales, format } = self;
        let columns = words.dim(-1)? * 32 / format.bits();
        let missing = columns - x.dim(-1)?;
        let fits = words.size() > 0
            && columns % MinifloatFormat::ROW_UNIT == 0
            && (0..MinifloatFormat::ROW_UNIT).contains(&missing)
            && *scales.shape() == *words.shape_with(words.rank() - 1, columns / format.block());
        ensure!(fits, "cannot multiply {x} by rows of {columns} weights with scales {scales}");
        let mut widths = vec![(0, 0); x.rank()];
        widths[x.rank() - 1].1 = missing;
        x.widen()?.pad(&widths, 0)
    }

    fn packed(&self) -> PackedWeights<'_> {
        PackedWeights {
            words: self.words,
            scales: self.scales,
            biases: None,
            group: self.format.block(),
            bits: self.format.bits(),
            mode: self.format.mode(),
        }
    }

    /// `x` times the transpose of the one matrix, in float32.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        x.by_rows(self.words.dim(-2)?, |x, _| self.packed().product(&self.operand(x)?))
    }

    /// Like [`Array::matmul_gathered`], with the transposes of these matrices, in float32.
    pub fn apply_gathered(&self, x: &Array, picks: &Indices, sorted: bool) -> Result<Array> {
        let rows = x.dim(0)?;
        if picks.array().shape() == [rows] && Array::needs_batches(rows as usize) {
            return Array::in_batches(rows, |span| {
                self.apply_gathered(&x.slice_axis(0, span)?, &picks.slice_axis(0, span)?, sorted)
            });
        }
        let x = self.operand(x)?;
        let picks = picks.for_axis_of(self.words.dims::<3>()?[0])?;
        let sorted = sorted && !quirks::SORTED_EXPERT_TILES.needs_detour(self.words.dim(1)? > MOST_ROWS);
        self.packed().gathered_product(&x, picks, sorted)
    }
}
