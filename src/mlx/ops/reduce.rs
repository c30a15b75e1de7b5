//! Reductions that keep their operand's type, handle empty axes, and do not lose long sums.

use anyhow::{Result, bail};

use crate::ir::{DType, Shape, shape};
use crate::mlx::array::raw::narrow_all;
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::mlx::backend::stream;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Reduction, formula, fused};
use crate::sys::mlx::*;

/// The CPU adds float32 in order, which drifts past about this many terms. GPUs add in trees.
const LONG_SUM: i64 = 4096;

impl Array {
    pub fn reduce(&self, reduction: Reduction, axes: &[i64], keep_dims: bool) -> Result<Self> {
        let indices = shape::axes(axes, self.rank())?;
        let kept = |(axis, &dim): (usize, &i64)| {
            if indices.contains(&axis) { keep_dims.then_some(1) } else { Some(dim) }
        };
        let dims: Shape = self.shape().iter().enumerate().filter_map(kept).collect();
        if self.size() == 0 {
            return Self::full(&dims, self.dtype(), reduction.identity(self.dtype()));
        }
        let terms: i64 = indices.iter().map(|&axis| self.shape()[axis]).product();
        if terms == 1 {
            return self.reshape(&dims);
        }
        // Reducing in memory order reads the elements in sequence.
        if let Some((source, order)) = &self.lineage().transpose_of {
            let axes: Shape = indices.iter().map(|&axis| order[axis]).collect();
            return source.reduce(reduction, &axes, true)?.transpose(order)?.reshape(&dims);
        }
        if let Some(fast) = cpu::reduce(self, reduction, &indices, &dims)? {
            return Ok(fast);
        }

        let raw = narrow_all(axes)?;
        let apply = |x: &Self, function: unsafe extern "C" fn(_, _, _, _, _, _) -> _| {
            kernel!(function(x.raw(), raw.as_ptr(), raw.len(), keep_dims))
        };
        let sum = |x: &Self| {
            if x.dtype() == DType::F32 && terms > LONG_SUM && quirks::SERIAL_SUMS.is_present() {
                let wide = || apply(&x.cast(DType::F64)?, mlx_sum_axes)?.cast(DType::F32);
                return counters::as_one_kernel(|| stream::on_plain_cpu(wide));
            }
            apply(x, mlx_sum_axes)
        };
        let reduced = match reduction {
            Reduction::Max => apply(self, mlx_max_axes)?,
            Reduction::Min => apply(self, mlx_min_axes)?,
            Reduction::Product => apply(&self.widen()?, mlx_prod_axes)?,
            Reduction::Sum => sum(&self.widen()?)?,
            Reduction::Mean if self.dtype().is_int() && self.dtype().bits() < 64 => {
                sum(&self.cast(DType::I64)?)?.div(terms)?
            }
            Reduction::Mean => sum(&self.widen()?)?.div(terms)?,
        };
        reduced.cast(self.dtype())
    }

    /// Reduces every axis, to a scalar.
    pub fn reduce_all(&self, reduction: Reduction) -> Result<Self> {
        self.reduce(reduction, &(0..self.rank() as i64).collect::<Shape>(), false)
    }

    /// Running sums or products along `axis`. An `exclusive` one leaves out the element itself.
    pub fn accumulate(
        &self,
        reduction: Reduction,
        axis: i64,
        reverse: bool,
        exclusive: bool,
    ) -> Result<Self> {
        let function = match reduction {
            Reduction::Sum => mlx_cumsum_axis,
            Reduction::Product => mlx_cumprod_axis,
            _ => bail!("there is no running {reduction:?}"),
        };
        let axis = self.axis(axis)? as i32;
        if self.size() == 0 {
            return Ok(self.clone());
        }
        // A GPU sizes its work by the axis's stride, which means nothing for one element.
        if self.shape()[axis as usize] == 1 {
            let nothing = || Self::full(self.shape(), self.dtype(), reduction.identity(self.dtype()));
            return if exclusive { nothing() } else { Ok(self.clone()) };
        }
        let is_long = |dims: &[i64]| dims.iter().any(|&dim| dim > 1);
        let is_middle =
            is_long(&self.shape()[..axis as usize]) && is_long(&self.shape()[axis as usize + 1..]);
        if quirks::MIDDLE_AXIS_SCAN.needs_detour(is_middle) {
            let last = self.move_axis(axis.into(), -1)?.accumulate(reduction, -1, reverse, exclusive)?;
            return last.move_axis(-1, axis.into());
        }
        let wide = self.widen()?.dense()?;
        let same_type = mlx_optional_dtype { value: MLX_BOOL, has_value: false };
        kernel!(function(wide.raw(), axis, reverse, !exclusive, same_type))?.cast(self.dtype())
    }

    /// `log(sum(exp(self)))`, which does not overflow.
    pub fn log_sum_exp(&self, axes: &[i64], keep_dims: bool) -> Result<Self> {
        // An infinite peak would cancel itself to NaN.
        let peak = fused([&self.reduce(Reduction::Max, axes, true)?], |x| {
            x[0].keep_where(&x[0].sub(&x[0])?.equal(0)?, 0)
        })?;
        let sum = self.exp_sum_below(&peak, axes, keep_dims)?;
        fused([&sum, &peak.reshape(sum.shape())?], |x| x[0].log()?.add(&x[1]))
    }

    pub fn log_softmax(&self, axis: i64) -> Result<Self> {
        if self.axis(axis)? + 1 == self.rank()
            && let Some(fast) = cpu::log_softmax(self)?
        {
            return Ok(fast);
        }
        let x = self;
        let peak = self.reduce(Reduction::Max, &[axis], true)?;
        let sum = x.exp_sum_below(&peak, &[axis], true)?;
        // Adding the peak to the logarithm first would round away the differences between large values.
        formula!(|x, peak, sum| x.sub(peak)?.sub(sum.log()?))
    }

    fn exp_sum_below(&self, peak: &Self, axes: &[i64], keep_dims: bool) -> Result<Self> {
        fused([self, peak], |x| x[0].widen()?.sub(&x[1])?.exp())?.reduce(Reduction::Sum, axes, keep_dims)
    }
}
