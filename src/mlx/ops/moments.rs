//! Means and variances, computed in the order in which the elements lie in memory.

use anyhow::Result;

use crate::ir::{DType, Shape, shape};
use crate::mlx::array::layout::inverse;
use crate::mlx::backend::metal::moments as metal;
use crate::mlx::backend::metal::trial::{Trial, sample_array};
use crate::mlx::{Array, Reduction, fused};

/// Both are at least float32, and keep the axes that they were taken over.
pub struct Moments {
    pub mean: Array,
    pub variance: Array,
}

impl Array {
    pub fn moments(&self, axes: &[i64]) -> Result<Moments> {
        static TRIAL: Trial = Trial::new("means and variances", 1);
        let Some(dims) = self.as_columns(axes)? else { return self.moments_by_reductions(axes) };
        let sample = || sample_array(&[2, 1031, 19], 1.0, 0)?.add(Self::iota(19, DType::F32)?.div(19)?);
        let composed = |x: &Self| x.moments_by_reductions(&[1]).map(|both| vec![both.mean, both.variance]);
        let (stored, order) = self.untransposed();
        let results = TRIAL.choose(&stored.widen()?.reshape(&dims)?, sample, metal::run, composed)?;
        let mut kept = Shape::from_slice(self.shape());
        shape::axes(axes, self.rank())?.iter().for_each(|&axis| kept[axis] = 1);
        let restore = |result: &Self| match order {
            Some(order) => {
                let dims: Shape = inverse(order).iter().map(|&axis| kept[axis as usize]).collect();
                result.reshape(&dims)?.transpose(order)
            }
            None => result.reshape(&kept),
        };
        Ok(Moments { mean: restore(&results[0])?, variance: restore(&results[1])? })
    }

    /// Whether [`Self::moments`] costs less than moving `axes` last, as MLX's fused norms need them.
    pub fn has_cheap_moments(&self, axes: &[i64]) -> Result<bool> {
        Ok(self.as_columns(axes)?.is_some())
    }

    /// Our memory as `[batch, rows, columns]` with `axes` for its rows, if a kernel of ours takes that.
    fn as_columns(&self, axes: &[i64]) -> Result<Option<[i64; 3]>> {
        let (stored, order) = self.untransposed();
        let in_memory = |&axis: &usize| order.map_or(axis, |order| order[axis] as usize);
        let mut axes: Vec<_> = shape::axes(axes, self.rank())?.iter().map(in_memory).collect();
        axes.sort_unstable();
        let are_neighbours = !axes.is_empty() && axes.is_sorted_by(|a, b| a + 1 == *b);
        if !are_neighbours || !Trial::is_for_this_device() || self.dtype() == DType::F64 || self.size() == 0 {
            return Ok(None);
        }
        let (outer, rest) = stored.shape().split_at(axes[0]);
        let (rows, inner) = rest.split_at(axes.len());
        let dims = [outer, rows, inner].map(|part| part.iter().product());
        Ok(metal::takes(dims).then_some(dims))
    }

    fn moments_by_reductions(&self, axes: &[i64]) -> Result<Moments> {
        let mean = self.widen()?.reduce(Reduction::Mean, axes, true)?;
        let squares = fused([self, &mean], |x| x[0].widen()?.sub(&x[1])?.square())?;
        Ok(Moments { variance: squares.reduce(Reduction::Mean, axes, true)?, mean })
    }
}
