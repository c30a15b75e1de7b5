//! Gathers and updates. MLX checks no index, so each one passes a guard first.

use anyhow::{Result, ensure};

use super::Array;
use crate::ir::shape::{self, Span};
use crate::ir::{DType, Shape};
use crate::sys::mlx::*;

impl Array {
    /// Indices that are safe on an axis of size `dim`. Negative ones count from its end.
    pub(super) fn indices_into(&self, dim: i64) -> Result<Self> {
        self.within(-dim..=dim - 1, "index")
    }

    /// Replaces `axis` with the axes of `indices`.
    pub fn take(&self, indices: &Self, axis: i64) -> Result<Self> {
        let axis = self.axis(axis)?;
        let indices = indices.indices_into(self.shape()[axis])?;
        if self.size() == 0 || indices.size() == 0 {
            let dims = [&self.shape()[..axis], indices.shape(), &self.shape()[axis + 1..]].concat();
            return Self::full(&dims, self.dtype(), 0);
        }
        kernel!(mlx_take_axis(self.raw(), indices.raw(), axis as i32))
    }

    /// NumPy's `take_along_axis`: the other axes of the two arrays broadcast.
    pub fn take_along(&self, indices: &Self, axis: i64) -> Result<Self> {
        let axis = self.axis(axis)?;
        ensure!(indices.rank() == self.rank(), "the indices {indices} do not have the rank of {self}");
        let indices = indices.indices_into(self.shape()[axis])?;
        if self.size() == 0 || indices.size() == 0 {
            let mut others = Shape::from_slice(self.shape());
            others[axis] = 1;
            return Self::full(&shape::broadcast(&others, indices.shape())?, self.dtype(), 0);
        }
        kernel!(mlx_take_along_axis(self.raw(), indices.raw(), axis as i32))
    }

    /// The indices that put `axis` in ascending order. The sort is stable, and NaN comes last.
    pub fn argsort(&self, axis: i64) -> Result<Self> {
        let axis = self.axis(axis)?;
        if self.size() == 0 {
            return Self::full(self.shape(), DType::I32, 0);
        }
        kernel!(mlx_argsort_axis(self.raw(), axis as i32))?.bitcast(DType::I32)
    }

    /// A copy with `spans` replaced. MLX writes in place if nothing else holds our bytes by then.
    pub fn with_slice(&self, spans: &[Span], update: &Self) -> Result<Self> {
        let dims: Shape = spans.iter().map(|span| span.len).collect();
        let fits =
            spans.len() == self.rank() && spans.iter().zip(self.shape()).all(|(span, &dim)| span.fits(dim));
        ensure!(fits && *dims == *update.shape(), "cannot write {update} into {spans:?} of {self}");
        if update.size() == 0 {
            return Ok(self.clone());
        }
        let ([start, stop, step], rank) = (self.slice_bounds(spans)?, self.rank());
        kernel!(mlx_slice_update(
            self.raw(),
            update.raw(),
            start.as_ptr(),
            rank,
            stop.as_ptr(),
            rank,
            step.as_ptr(),
            rank
        ))
    }
}
