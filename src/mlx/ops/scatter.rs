//! Writing elements by index, also for the 64-bit types that no GPU scatters.

use anyhow::{Result, bail, ensure};

use crate::ir::shape::{self, Span};
use crate::ir::{DType, Shape};
use crate::mlx::backend::{cpu, quirks};
use crate::mlx::{Array, IndexTuples, Reduction};
use crate::sys::mlx::*;

/// See [`quirks::SCATTER_AXIS_LIMIT`].
const MOST_AXES: usize = 10;

fn can_scatter(dtype: DType) -> bool {
    dtype.size() < 8 || !quirks::NO_WIDE_SCATTER.is_present()
}

pub(in crate::mlx) fn combine(a: &Array, b: &Array, reduction: Reduction) -> Result<Array> {
    match reduction {
        Reduction::Sum => a.add(b),
        Reduction::Mean => bail!("a mean cannot be taken a part at a time"),
        Reduction::Product => a.mul(b),
        Reduction::Max => a.maximum(b),
        Reduction::Min => a.minimum(b),
    }
}

impl Array {
    /// A copy with `updates` at `positions`, or with each reduced into the element that is there.
    /// MLX writes in place if nothing else holds our bytes by then.
    pub fn scatter(
        &self,
        positions: &IndexTuples,
        updates: &Self,
        reduction: Option<Reduction>,
    ) -> Result<Self> {
        let rest = positions.rest(self)?;
        let dtype = self.dtype();
        let dims = [&positions.shape, rest].concat();
        ensure!(updates.shape() == dims, "the updates {updates} do not have the shape {dims:?}");
        if updates.size() == 0 {
            return Ok(self.clone());
        }
        if let Some(fast) = cpu::scatter(self, &positions.indices, &positions.shape, updates, reduction)? {
            return Ok(fast.laid_out_like(self));
        }
        // MLX gives the updates the axes of the positions and all of ours.
        let axes = positions.shape.len() + self.rank();
        if positions.indices.is_empty() || quirks::SCATTER_AXIS_LIMIT.needs_detour(axes > MOST_AXES) {
            let rows = |x: &Self| x.reshape(&[-1, shape::element_count(rest)? as i64]);
            return rows(self)?
                .scatter(&positions.listed()?, &rows(updates)?, reduction)?
                .reshape(self.shape());
        }
        let scatter_as =
            |wide| self.cast(wide)?.scatter(positions, &updates.cast(wide)?, reduction)?.cast(dtype);
        match reduction {
            Some(_) if dtype.is_half() => scatter_as(DType::F32),
            Some(_) if dtype == DType::Bool => scatter_as(DType::I32),
            _ if dtype.size() < 4 => self.with_aligned_loads()?.scatter_kernel(positions, updates, reduction),
            _ if can_scatter(dtype) => self.scatter_kernel(positions, updates, reduction),
            _ => self.scatter_by_gathering(positions, updates, reduction),
        }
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
        let [start, stop, step] = self.slice_bounds(spans)?;
        let rank = self.rank();
        let updated = kernel!(mlx_slice_update(
            self.raw(),
            update.raw(),
            start.as_ptr(),
            rank,
            stop.as_ptr(),
            rank,
            step.as_ptr(),
            rank
        ))?;
        // MLX returns an update of the whole as it is.
        Ok(if update.size() == self.size() { updated } else { updated.laid_out_like(self) })
    }

    fn scatter_kernel(
        &self,
        positions: &IndexTuples,
        updates: &Self,
        reduction: Option<Reduction>,
    ) -> Result<Self> {
        ensure!(can_scatter(self.dtype()), "the GPU cannot scatter {}", self.dtype());
        let function = match reduction {
            None => mlx_scatter,
            Some(Reduction::Sum) => mlx_scatter_add,
            Some(Reduction::Mean) => bail!("MLX scatters no means"),
            Some(Reduction::Product) => mlx_scatter_prod,
            Some(Reduction::Max) => mlx_scatter_max,
            Some(Reduction::Min) => mlx_scatter_min,
        };
        let (list, axes) = positions.raw()?;
        let slices =
            updates.reshape(&[&*positions.shape, &vec![1; axes.len()], positions.rest(self)?].concat())?;
        ensure!(slices.rank() <= MOST_AXES, "CUDA cannot scatter {slices}");
        Ok(kernel!(function(self.raw(), list.0, slices.raw(), axes.as_ptr(), axes.len()))?
            .laid_out_like(self))
    }

    /// Scatters only the number of the last update to each position, and then gathers that update.
    fn scatter_by_gathering(
        &self,
        positions: &IndexTuples,
        updates: &Self,
        reduction: Option<Reduction>,
    ) -> Result<Self> {
        let rest = positions.rest(self)?;
        let count = shape::element_count(&positions.shape)? as i64;
        let rows = self.reshape(&[&[-1], rest].concat())?;
        let mut updates = updates.reshape(&[&[count], rest].concat())?;
        let per_row = |x: Self| x.reshape(&[vec![-1], vec![1; rest.len()]].concat());
        let row_at = |index: &Self, of: &Self| IndexTuples::trusted(index.clone(), of.shape()[0]);
        let mut targets = positions.listed()?.indices.remove(0);
        if let Some(reduction) = reduction {
            // Sorted by target, each update takes in twice as many of its forerunners with each step.
            let order = row_at(&targets.argsort(0)?, &targets);
            targets = targets.gather(&order)?;
            updates = updates.gather(&order)?;
            for shift in (0..).map(|step| 1 << step).take_while(|&shift| shift < count) {
                let earlier = Span::new(0, count - shift);
                let later = Span::new(shift, count - shift);
                let same = targets.slice_axis(0, earlier)?.equal(targets.slice_axis(0, later)?)?;
                let own = updates.slice_axis(0, later)?;
                let joined = combine(&updates.slice_axis(0, earlier)?, &own, reduction)?;
                let head = updates.slice_axis(0, Span::new(0, shift))?;
                updates = Self::concat(&[&head, &joined.keep_where(&per_row(same)?, &own)?], 0)?;
            }
        }
        let nobody = Self::full(&rows.shape()[..1], DType::I32, -1)?;
        let numbers = Self::iota(count, DType::I32)?;
        let last = nobody.scatter_kernel(&row_at(&targets, &rows), &numbers, Some(Reduction::Max))?;
        let mut new = updates.gather(&row_at(&last, &updates))?;
        if let Some(reduction) = reduction {
            new = combine(&rows, &new, reduction)?;
        }
        new.keep_where(&per_row(last.greater_equal(0)?)?, &rows)?.reshape(self.shape())
    }
}
