//! Rearranging one axis by a rule that the host knows. A transposed array keeps its memory order.

use anyhow::{Result, ensure};

use crate::ir::Shape;
use crate::ir::shape::{self, Span};
use crate::mlx::{Array, Positions};
use crate::sys::mlx::*;

/// From this many elements on, moving a row whole beats indexing each element.
const LONG_ROW: i64 = 8;

impl Array {
    /// Applies `f`, which keeps the rank, to the array as it lies in memory, with `axis` as it is there.
    pub fn along_stored_axis(
        &self,
        axis: usize,
        f: impl FnOnce(&Self, usize) -> Result<Self>,
    ) -> Result<Self> {
        match &self.lineage().transpose_of {
            Some((source, order)) => f(source, order[axis] as usize)?.transpose(order),
            None => f(self, axis),
        }
    }

    /// Our shape with another size for `axis`.
    pub fn shape_with(&self, axis: usize, len: i64) -> Shape {
        let mut dims = Shape::from_slice(self.shape());
        dims[axis] = len;
        dims
    }

    /// Repeats `axis` as a whole `whole` times, and each of its elements `each` times.
    pub fn repeat_axis(&self, axis: usize, whole: i64, each: i64) -> Result<Self> {
        let dim = self.shape()[axis];
        let dims = self.shape_with(axis, shape::element_count(&[whole, dim, each])? as i64);
        if dim == 1 || (whole, each) == (1, 1) {
            return self.broadcast_to(&dims);
        }
        if dims.contains(&0) {
            return Self::full(&dims, self.dtype(), 0);
        }
        self.along_stored_axis(axis, |x, axis| {
            let around = |middle: &[i64]| [&x.shape()[..axis], middle, &x.shape()[axis + 1..]].concat();
            let repeated = x.reshape(&around(&[1, dim, 1]))?.broadcast_to(&around(&[whole, dim, each]))?;
            repeated.contiguous()?.launched()?.reshape(&around(&[whole * dim * each]))
        })
    }

    /// An `axis` of `len` elements, each of them ours at `source` of its index. Even steps are a view.
    pub fn pick(&self, axis: usize, len: i64, source: impl Fn(i64) -> i64) -> Result<Self> {
        let (dim, dims) = (self.shape()[axis], self.shape_with(axis, len));
        if dims.contains(&0) {
            return Self::full(&dims, self.dtype(), 0);
        }
        let table = Self::table(len, &source)?;
        let follows = |rule: &dyn Fn(i64) -> i64| (0..len).all(|at| source(at) == rule(at));
        ensure!(
            (0..len).all(|at| (0..dim).contains(&source(at))),
            "an index is outside axis {axis} of {self}"
        );
        let (start, step) = (source(0), source(1.min(len - 1)) - source(0));
        if follows(&|at| start + at * step) {
            let span = if step == 0 { Span::new(start, 1) } else { Span { start, len, step } };
            return self.slice_axis(axis as i64, span)?.broadcast_to(&dims);
        }
        if len % dim == 0 && follows(&|at| at / (len / dim)) {
            return self.repeat_axis(axis, 1, len / dim);
        }
        self.along_stored_axis(axis, |x, axis| {
            let (outer, row) = (x.shape()[..axis].iter().product(), x.shape()[axis + 1..].iter().product());
            if row < LONG_ROW || outer * dim > i32::MAX.into() {
                let table = table.laid_along(axis, x.rank())?;
                return kernel!(mlx_take_along_axis(x.raw(), table.raw(), axis as i32));
            }
            // One index into the first axis of a matrix is the form that Metal has a fast kernel for.
            let starts = Self::table(outer, |at| at * dim)?.unsqueeze(1)?;
            let index = if outer == 1 { table.unsqueeze(0)? } else { starts.add(&table)? };
            let rows = Positions::trusted(index, outer * dim);
            x.reshape(&[outer * dim, row])?.gather(&rows)?.reshape(&x.shape_with(axis, len))
        })
    }

    /// A vector as an array of `rank` that varies along `axis`, to broadcast.
    pub fn laid_along(&self, axis: usize, rank: usize) -> Result<Self> {
        self.reshape(&(0..rank).map(|at| if at == axis { self.size() as i64 } else { 1 }).collect::<Shape>())
    }
}
