//! Gathers. MLX checks no index, so each one passes a guard first.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::ir::shape::{self, Span};
use crate::ir::{DType, Shape, Tensor};
use crate::mlx::Array;
use crate::mlx::array::list::List;
use crate::mlx::array::raw::{narrow, narrow_all};
use crate::mlx::backend::cpu;
use crate::sys::mlx::*;

/// Metal binds 31 buffers to a kernel, and its gather uses 20 before the first index array.
const MOST_INDEX_ARRAYS: usize = 11;

/// From this many elements on, moving a row whole beats indexing each element.
const LONG_ROW: i64 = 8;

/// Arrays that index an array's leading axes, one each, and broadcast together. They are in range.
pub struct IndexTuples {
    pub(in crate::mlx) indices: Vec<Array>,
    /// The sizes of the axes that they index.
    bounds: Shape,
    /// What they broadcast to.
    pub(in crate::mlx) shape: Shape,
}

impl IndexTuples {
    /// The last axis of `tuples` indexes `dims`, after `batch` axes that the two have in common.
    pub fn of_tuples(tuples: &Array, dims: &[i64], batch: usize) -> Result<Self> {
        let width = tuples.dim(-1)? as usize;
        let shape = &tuples.shape()[..tuples.rank() - 1];
        let fits = batch <= shape.len() && batch + width <= dims.len() && shape[..batch] == dims[..batch];
        ensure!(fits, "the indices {tuples} do not fit data of shape {dims:?}");
        let tuples = tuples.tuples_into(&dims[batch..][..width])?;
        let counters = (0..batch).map(|axis| Array::counter(shape, axis, tuples.dtype()));
        let columns = (0..width as i64).map(|at| tuples.slice_axis(-1, Span::new(at, 1))?.reshape(shape));
        let indices = counters.chain(columns).try_collect()?;
        Ok(Self { indices, bounds: dims[..batch + width].into(), shape: shape.into() })
    }

    /// Each element's own position in `indices`, with its value in place of the one along `axis`.
    pub fn along(indices: &Array, dims: &[i64], axis: i64) -> Result<Self> {
        let axis = indices.fit_along(dims, axis)?;
        let shape = indices.shape();
        let index = |at| {
            if at == axis {
                indices.indices_into(dims[at])
            } else {
                Array::counter(shape, at, indices.dtype())
            }
        };
        Ok(Self {
            indices: (0..dims.len()).map(index).try_collect()?,
            bounds: dims.into(),
            shape: shape.into(),
        })
    }

    /// Into one axis of size `dim`, for an `index` that is in range by construction.
    pub(in crate::mlx) fn trusted(index: Array, dim: i64) -> Self {
        Self { bounds: Shape::from_elem(dim, 1), shape: index.shape().into(), indices: vec![index] }
    }

    /// The same positions, as one row-major index into the axes merged.
    fn merged(&self) -> Result<Self> {
        let mut flat = Array::full(&self.shape, DType::I64, 0)?;
        for (index, &dim) in self.indices.iter().zip(&self.bounds) {
            let index = index.cast(DType::I64)?;
            flat = flat.mul(dim)?.add(index.add(dim)?.keep_where(&index.less(0)?, &index)?)?;
        }
        Ok(Self::trusted(flat, shape::element_count(&self.bounds)? as i64))
    }

    /// Like [`Self::merged`], as a vector.
    pub(in crate::mlx) fn listed(&self) -> Result<Self> {
        let merged = self.merged()?;
        Ok(Self::trusted(merged.indices[0].reshape(&[-1])?, merged.bounds[0]))
    }

    /// The axes of `data` that are not indexed.
    pub(in crate::mlx) fn rest<'a>(&self, data: &'a Array) -> Result<&'a [i64]> {
        ensure!(data.shape().starts_with(&self.bounds), "the indices were not made for {data}");
        Ok(&data.shape()[self.bounds.len()..])
    }

    /// The index arrays and their axes, as MLX takes them.
    pub(in crate::mlx) fn raw(&self) -> Result<(List, Vec<i32>)> {
        let full: Vec<_> = self.indices.iter().map(|index| index.broadcast_to(&self.shape)).try_collect()?;
        Ok((List::new(&full)?, (0..full.len() as i32).collect()))
    }
}

impl Array {
    /// An int32 vector made on the host, where guards can check it at no cost to the device.
    pub fn table(len: i64, entry: impl Fn(i64) -> i64) -> Result<Self> {
        ensure!(len <= 1 << 28, "an axis of {len} elements is too long to index");
        Self::filled(DType::I32, &[len], |bytes| {
            for (at, bytes) in (0..).zip(bytes.chunks_exact_mut(4)) {
                bytes.copy_from_slice(&narrow(entry(at))?.to_le_bytes());
            }
            Ok(())
        })
    }

    /// `0, 1, ...` along one axis of `dims`, with size one on the others.
    fn counter(dims: &[i64], axis: usize, dtype: DType) -> Result<Self> {
        if dims.contains(&0) {
            return Self::full(dims, dtype, 0);
        }
        Self::from_tensor(&Tensor::vector(dtype, 0..dims[axis]))?.laid_along(axis, dims.len())
    }

    /// Checks that these indices are no larger than `dims`, except along `axis`, which it returns.
    pub fn fit_along(&self, dims: &[i64], axis: i64) -> Result<usize> {
        let axis = shape::axis(axis, dims.len())?;
        let fits = |at: usize| at == axis || self.shape()[at] <= dims[at];
        ensure!(
            self.rank() == dims.len() && (0..dims.len()).all(fits),
            "the indices {self} do not fit data of shape {dims:?}"
        );
        Ok(axis)
    }

    /// [`Self::indices_into`] for tuples along the last axis, with one check for all of `dims`.
    fn tuples_into(&self, dims: &[i64]) -> Result<Self> {
        if self.size() == 0 {
            return Ok(self.clone());
        }
        if let Ok(&dim) = dims.iter().all_equal_value() {
            return self.indices_into(dim);
        }
        let shortest = dims.iter().min().map_or(0, |&dim| i128::from(dim));
        if self.known_extremes().is_some_and(|(least, most)| least >= -shortest && most < shortest) {
            return Ok(self.clone());
        }
        // NonZero gives a row for each axis, which exports transpose.
        let (stored, order) = self.untransposed();
        let tuple_axis = order.map_or(self.rank() - 1, |order| order[self.rank() - 1] as usize);
        if let Some(numbers) = stored.host_numbers() {
            let run = stored.shape()[tuple_axis + 1..].iter().product::<i64>() as usize;
            let bounds = dims.iter().flat_map(|dim| std::iter::repeat_n(dim, run)).cycle();
            let mut pairs = numbers.map(|number| number.to_int() as i64).zip(bounds);
            if let Some((index, dim)) = pairs.find(|&(index, &dim)| !(-dim..dim).contains(&index)) {
                bail!("index {index} is outside [{}, {}]", -dim, dim - 1);
            }
            return Ok(self.clone());
        }
        let message = format!("an index is outside the axes of sizes {dims:?}");
        ensure!(!dims.contains(&0), message);
        let bound = |f: fn(&i64) -> i64| Self::from_tensor(&Tensor::vector(self.dtype(), dims.iter().map(f)));
        let clamped = self.maximum(bound(|dim| -dim)?)?.minimum(bound(|dim| dim - 1)?)?;
        clamped.not_equal(self)?.fail_if_any(message)?;
        Ok(clamped)
    }

    /// Replaces the leading axes with the shape of `positions`.
    pub fn gather(&self, positions: &IndexTuples) -> Result<Self> {
        let rest = positions.rest(self)?;
        let dims = [&positions.shape, rest].concat();
        if dims.contains(&0) {
            return Self::full(&dims, self.dtype(), 0);
        }
        if !(1..=MOST_INDEX_ARRAYS).contains(&positions.indices.len()) {
            return self.reshape(&[&[-1], rest].concat())?.gather(&positions.merged()?);
        }
        if let Some(fast) = cpu::gather(self, &positions.indices, &positions.shape)? {
            return Ok(fast);
        }
        let (list, axes) = positions.raw()?;
        let sizes = narrow_all(&[&vec![1; axes.len()], rest].concat())?;
        kernel!(mlx_gather(self.raw(), list.0, axes.as_ptr(), axes.len(), sizes.as_ptr(), sizes.len()))?
            .reshape(&dims)
    }

    /// Indices that are safe on an axis of size `dim`. Negative ones count from its end.
    pub(in crate::mlx) fn indices_into(&self, dim: i64) -> Result<Self> {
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
        self.take_unguarded(&indices, axis)
    }

    pub(super) fn take_unguarded(&self, indices: &Self, axis: usize) -> Result<Self> {
        if let Some(fast) = cpu::take(self, indices, axis)? {
            return Ok(fast);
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
        self.take_along_unguarded(&indices, axis)
    }

    pub(super) fn take_along_unguarded(&self, indices: &Self, axis: usize) -> Result<Self> {
        if let Some(fast) = cpu::take_along(self, indices, axis)? {
            return Ok(fast);
        }
        kernel!(mlx_take_along_axis(self.raw(), indices.raw(), axis as i32))
    }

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
        self.pick_with(axis, len, source, Self::slice)
    }

    /// Adds elements before and after `axis`. `source` says which of ours stands at each index past an end.
    pub fn extend_axis(&self, axis: usize, widths: (i64, i64), source: impl Fn(i64) -> i64) -> Result<Self> {
        let (before, after) = widths;
        let dim = self.shape()[axis];
        self.along_stored_axis(axis, |x, axis| {
            // The join copies both ends, so a reflected one needs no copy of its own.
            let head = x.pick_with(axis, before, |at| source(at - before), Self::slice_for_a_copy)?;
            let tail = x.pick_with(axis, after, |at| source(at + dim), Self::slice_for_a_copy)?;
            Self::concat(&[&head, x, &tail], axis as i64)
        })
    }

    fn pick_with(
        &self,
        axis: usize,
        len: i64,
        source: impl Fn(i64) -> i64,
        slice: fn(&Self, &[Span]) -> Result<Self>,
    ) -> Result<Self> {
        let dim = self.shape()[axis];
        let dims = self.shape_with(axis, len);
        if dims.contains(&0) {
            return Self::full(&dims, self.dtype(), 0);
        }
        let table = Self::table(len, &source)?;
        let follows = |rule: &dyn Fn(i64) -> i64| (0..len).all(|at| source(at) == rule(at));
        ensure!(
            (0..len).all(|at| (0..dim).contains(&source(at))),
            "an index is outside axis {axis} of {self}"
        );
        let start = source(0);
        let step = source(1.min(len - 1)) - source(0);
        if follows(&|at| start + at * step) {
            let mut spans = Span::whole(self.shape());
            spans[axis] = if step == 0 { Span::new(start, 1) } else { Span { start, len, step } };
            return slice(self, &spans)?.broadcast_to(&dims);
        }
        self.along_stored_axis(axis, |x, axis| {
            if let Some(fast) = cpu::take(x, &table, axis)? {
                return Ok(fast);
            }
            if len % dim == 0 && follows(&|at| at / (len / dim)) {
                return x.repeat_axis(axis, 1, len / dim);
            }
            let outer = x.shape()[..axis].iter().product();
            let row = x.shape()[axis + 1..].iter().product();
            if row < LONG_ROW || outer * dim > i32::MAX.into() {
                let table = table.laid_along(axis, x.rank())?;
                return x.take_along_unguarded(&table, axis);
            }
            // One index into the first axis of a matrix is the form that Metal has a fast kernel for.
            let starts = Self::table(outer, |at| at * dim)?.unsqueeze(1)?;
            let index = if outer == 1 { table.unsqueeze(0)? } else { starts.add(&table)? };
            let rows = IndexTuples::trusted(index, outer * dim);
            x.reshape(&[outer * dim, row])?.gather(&rows)?.reshape(&x.shape_with(axis, len))
        })
    }

    /// A vector as an array of `rank` that varies along `axis`, to broadcast.
    pub fn laid_along(&self, axis: usize, rank: usize) -> Result<Self> {
        self.reshape(&(0..rank).map(|at| if at == axis { self.size() as i64 } else { 1 }).collect::<Shape>())
    }
}
