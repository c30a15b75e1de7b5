//! Weights in the layout of our own CPU kernels, for a device that [has those](crate::mlx::Device::packs_weights).

use anyhow::{Context, Result, ensure};

use super::int8::Offset;
use super::matmul::FEWEST_ROWS;
use super::parameters::{BlockFormat, Int8Panels};
use crate::ir::DType;
use crate::mlx::backend::cpu;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Cost, Window};

const NO_KERNEL: &str = "this device has no kernel for weights in panels";

impl Array {
    /// Lays out float `[outputs, window..., channels / groups]`, or a matrix with a row for each output.
    pub fn to_panels(&self, groups: i64) -> Result<Self> {
        cpu::pack(self, groups)?.context(NO_KERNEL)
    }

    /// The weights of shape `dims` that these panels were made of. Products and convolutions read the panels.
    pub fn as_weights(&self, dims: &[i64], groups: i64) -> Result<Self> {
        cpu::packed(self, dims, groups)?.context(NO_KERNEL)
    }
}

impl Int8Panels<'_> {
    /// Like [`Array::to_panels`], for 8-bit weights.
    pub fn pack(weights: &Array, groups: i64) -> Result<Array> {
        cpu::pack_int8(weights, groups)?.context(NO_KERNEL)
    }

    /// `x` times the transpose of the one matrix, in int32.
    pub fn multiply(&self, x: &Offset) -> Result<Array> {
        let (values, zero) = x.unsigned()?;
        let &[outputs, depth] = self.dims else { unreachable!("a product's weights are a matrix") };
        ensure!(
            values.rank() > 0 && values.dim(-1)? == depth,
            "cannot multiply {values} by {depth} rows of weights"
        );
        ensure!(zero.rank() == 0 || zero.dim(-1)? == 1, "the zero point {zero} is not one for each row");
        let last = values.rank() - 1;
        if values.size() == 0 {
            return Array::full(&values.shape_with(last, outputs), DType::I32, 0);
        }
        let multiply = |values: &Array, zeros: &Array| {
            cpu::int8_conv(values, zeros, self, &[], &values.shape_with(last, outputs))?.context(NO_KERNEL)
        };
        if zero.rank() > 0 || last == 0 {
            let zeros = if zero.rank() == 0 { zero } else { zero.broadcast_to(&values.shape_with(last, 1))? };
            return multiply(&values, &zeros);
        }
        values.by_rows(outputs, |values, _| multiply(values, &zero))
    }

    /// [`Array::conv`], in int32, of an array with one zero point.
    pub fn convolve(&self, x: &Offset, windows: &[Window]) -> Result<Array> {
        let (values, zero) = x.unsigned()?;
        ensure!(zero.rank() == 0, "{values} has more than one zero point");
        let weights = Array::full(self.dims, DType::I8, 0)?;
        let cost = Cost { scratch_bytes: 0, operations: weights.size() as u64, fewest: FEWEST_ROWS };
        values.conv_shape(&weights, windows, self.groups)?;
        values.over_windows(windows, cost, |piece| {
            let values = piece.of(&values)?;
            let dims = values.conv_shape(&weights, &piece.windows, self.groups)?;
            if values.size() == 0 {
                return Array::full(&dims, DType::I32, 0);
            }
            counters::performs(weights.size(), dims[..dims.len() - 1].iter().product::<i64>() as usize);
            cpu::int8_conv(&values, &zero, self, &piece.windows, &dims)?.context(NO_KERNEL)
        })
    }
}

impl BlockFormat {
    /// Lays out `[outputs, bytes]` of codes, and `[outputs, blocks]` of scales and of any zero points.
    pub fn pack(self, codes: &Array, scales: &Array, zero_points: Option<&Array>) -> Result<Array> {
        let [outputs, blocks] = scales.dims()?;
        let fits = codes.shape() == [outputs, blocks * self.size * self.bits / 8]
            && zero_points.map(Array::shape) == self.has_biases.then_some(scales.shape());
        ensure!(fits, "the codes {codes} or their zero points do not fit the scales {scales}");
        let words = codes.bitcast(DType::U32)?;
        let scales = scales.cast(DType::F32)?;
        let biases = zero_points.map(|zero_points| scales.mul(zero_points)?.neg()).transpose()?;
        let parts: Vec<_> = [&words, &scales].into_iter().chain(&biases).collect();
        cpu::pack_blocks(&parts, self)?.context(NO_KERNEL)
    }

    /// `x`, rounded to 8 bits, times the transpose of the weights that `panels` hold for so many `outputs`.
    pub fn multiply(self, x: &Array, panels: &Array, outputs: i64) -> Result<Array> {
        x.by_rows(outputs, |x, _| {
            let sums = cpu::block_matmul(x, panels, self, outputs)?;
            sums.with_context(|| format!("{x} does not fit the weights' blocks"))?.cast(x.dtype())
        })
    }
}
