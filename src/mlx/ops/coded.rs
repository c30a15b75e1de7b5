//! Products with weights that are codes in a table, for which MLX has no kernel.

use anyhow::{Result, ensure};

use super::parameters::CodedMatrix;
use crate::ir::DType;
use crate::ir::shape::Span;
use crate::mlx::backend::metal::coded as metal;
use crate::mlx::backend::metal::trial::{Trial, sample_array};
use crate::mlx::{Array, Cost};

impl CodedMatrix {
    /// How many weights a row has, once it is sure that the parts fit together.
    fn columns(&self) -> Result<i64> {
        let Self { bytes, table, scales, block } = self;
        let [rows, width] = bytes.dims()?;
        let columns = width * table.dim(-1)?;
        let fits = [bytes.dtype(), table.dtype(), scales.dtype()] == [DType::U8, DType::F32, DType::F32]
            && matches!(table.shape(), [256, 1 | 2])
            && bytes.size() > 0
            && *block > 0
            && scales.shape() == [rows, (columns + block - 1) / block];
        ensure!(fits, "the scales {scales} do not fit {rows} rows of {columns} weights in blocks of {block}");
        Ok(columns)
    }

    /// Some rows of the weights, in float32.
    pub fn expand(&self, rows: Span) -> Result<Array> {
        let columns = self.columns()?;
        let block = self.block.min(columns);
        let bytes = self.bytes.slice_axis(0, rows)?;
        // The table has an entry for every byte.
        let values = self.table.take_unguarded(&bytes, 0)?.flatten_from(1)?;
        let blocks =
            values.pad(&[(0, 0), (0, (-columns).rem_euclid(block))], 0)?.reshape(&[rows.len, -1, block])?;
        let scaled = blocks.mul(self.scales.slice_axis(0, rows)?.unsqueeze(2)?)?;
        scaled.flatten_from(1)?.slice_axis(1, Span::new(0, columns))
    }

    /// The rows of `x` times the transpose of the weights, as a matrix.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        static TRIAL: Trial = Trial::new("products with coded weights", 1);
        let columns = self.columns()?;
        ensure!(x.size() > 0 && x.dim(-1)? == columns, "cannot multiply {x} by rows of {columns} weights");
        let x = x.reshape(&[-1, columns])?;
        if !metal::takes(self, &x) {
            return self.apply_expanded(&x);
        }
        let results = TRIAL.choose(
            &(self.clone(), x.widen()?),
            Self::sample,
            |(weights, x)| metal::run(weights, x),
            |(weights, x)| Ok(vec![weights.apply_expanded(x)?]),
        )?;
        results[0].cast(x.dtype())
    }

    fn apply_expanded(&self, x: &Array) -> Result<Array> {
        let row_bytes = x.dim(1)? as usize * DType::F32.size();
        Array::in_pieces(self.bytes.dim(0)?, Cost::scratch(row_bytes), 1, |rows| {
            x.matmul(&self.expand(rows)?.cast(x.dtype())?.matrix_transpose()?)
        })
    }

    /// Weights that fill neither their last threadgroup nor their last block, and rows to multiply.
    fn sample() -> Result<(Self, Array)> {
        let weights = Self {
            bytes: Array::table(11 * 300, |at| at * at % 251)?.cast(DType::U8)?.reshape(&[11, 300])?,
            table: sample_array(&[256, 2], 1.0, 0)?,
            scales: sample_array(&[11, 10], 0.1, 1)?,
            block: 64,
        };
        Ok((weights, sample_array(&[2, 600], 1.0, 2)?))
    }
}
