//! Views, joins and padding.

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::ir::shape::{self, Span};
use crate::ir::{DType, Shape};
use crate::mlx::array::layout::inverse;
use crate::mlx::array::list::List;
use crate::mlx::array::raw::{narrow, narrow_all, raw_dtype, raw_shape};
use crate::mlx::backend::{cpu, quirks};
use crate::mlx::runtime::counters;
use crate::mlx::{Array, IntoArray};
use crate::sys::mlx::*;

impl Array {
    /// Marks a new view as holding only elements of `source`.
    fn drawn_from(self, source: &Self) -> Self {
        let supplied = || (source.dtype().is_int() && source.is_on_host()).then(|| source.clone());
        self.with_lineage(|lineage| {
            lineage.drawn_from = source.lineage().drawn_from.clone().or_else(supplied)
        })
    }

    /// `target` may have one -1.
    pub fn reshape(&self, target: &[i64]) -> Result<Self> {
        if target == self.shape() {
            return Ok(self.clone());
        }
        let target = shape::reshaped(self.shape(), target)?;
        if *target == *self.shape() {
            return Ok(self.clone());
        }
        if self.size() == 0 {
            return Self::empty(self.dtype(), &target);
        }
        if self.is_too_wide_to_transpose() {
            return self.copied()?.reshape(&target);
        }
        if let Some(fast) = cpu::reshape(self, &target)? {
            return fast.drawn_from(self).launched();
        }
        let raw = raw_shape(&target)?;
        let mut reshaped = view!(mlx_reshape(self.raw(), raw.as_ptr(), raw.len()))?;
        // MLX still marks a column-major array so once an axis is split, and its elementwise kernels then
        // pair the wrong elements. A transpose that moves nothing makes it look at the strides again.
        let long_axes = |dims: &[i64]| dims.iter().filter(|&&dim| dim > 1).count();
        if (2..long_axes(&target)).contains(&long_axes(self.shape())) && !self.is_on_host() {
            reshaped = reshaped.behind_a_view()?;
        }
        let reshaped = reshaped.drawn_from(self).laid_out_like(self);
        let strides =
            |dims: &[i64]| (0..=dims.len()).map(|at| dims[at..].iter().product()).collect::<Shape>();
        let merges_axes = || !strides(self.shape()).iter().all(|stride| strides(&target).contains(stride));
        let is_transposed = self.lineage().transpose_of.is_some();
        if !is_transposed && !self.lineage().is_strided {
            return Ok(reshaped);
        }
        if !merges_axes() {
            return Ok(reshaped.with_lineage(|lineage| lineage.is_strided = true));
        }
        if is_transposed {
            return reshaped.launched();
        }
        // Only the strides could tell whether this copies, so its memory is counted, but no kernel.
        counters::allocates(reshaped.nbytes());
        Ok(reshaped)
    }

    /// A transpose that moves nothing.
    pub(in crate::mlx) fn behind_a_view(&self) -> Result<Self> {
        let order = (0..self.rank() as i32).collect_vec();
        view!(mlx_transpose_axes(self.raw(), order.as_ptr(), order.len()))
    }

    /// Inserts an axis of size one, which becomes `axis` of the result.
    pub fn unsqueeze(&self, axis: i64) -> Result<Self> {
        let mut dims = Shape::from_slice(self.shape());
        dims.insert(shape::axis(axis, self.rank() + 1)?, 1);
        self.reshape(&dims)
    }

    /// Adds leading axes of size one, as broadcasting would.
    pub fn with_rank(&self, rank: usize) -> Result<Self> {
        ensure!(self.rank() <= rank, "{self} has more than {rank} dimensions");
        self.reshape(&[&vec![1; rank - self.rank()], self.shape()].concat())
    }

    /// Merges the axes from `axis` on into one.
    pub fn flatten_from(&self, axis: i64) -> Result<Self> {
        let (kept, merged) = self.shape().split_at(self.axis(axis)?);
        self.reshape(&[kept, &[shape::element_count(merged)? as i64]].concat())
    }

    pub fn broadcast_to(&self, target: &[i64]) -> Result<Self> {
        if target == self.shape() {
            return Ok(self.clone());
        }
        let raw = raw_shape(target)?;
        Ok(Self::fusable([self], |[x]| view!(mlx_broadcast_to(x.raw(), raw.as_ptr(), raw.len())))?
            .drawn_from(self)
            .with_lineage(|lineage| lineage.is_strided = true))
    }

    pub fn transpose(&self, order: &[i64]) -> Result<Self> {
        ensure!(order.len() == self.rank(), "the order {order:?} does not fit {self}");
        let order: Shape = shape::axes(order, self.rank())?.iter().map(|&axis| axis as i64).collect();
        if order.is_sorted() {
            return Ok(self.clone());
        }
        if let Some((source, first)) = &self.lineage().transpose_of {
            return source.transpose(&order.iter().map(|&axis| first[axis as usize]).collect::<Shape>());
        }
        let raw = narrow_all(&order)?;
        let moves_elements = !order.iter().filter(|&&axis| self.shape()[axis as usize] != 1).is_sorted();
        let source = self.clone();
        let view = move || view!(mlx_transpose_axes(source.raw(), raw.as_ptr(), raw.len()));
        // A later kernel can then still take over the work of the source.
        let transposed = if moves_elements && self.is_unbuilt() {
            let dims: Shape = order.iter().map(|&axis| self.shape()[axis as usize]).collect();
            Self::deferred_view(&dims, self.dtype(), view)?
        } else {
            view()?
        };
        Ok(transposed
            .drawn_from(self)
            .with_lineage(|lineage| lineage.transpose_of = moves_elements.then(|| (self.clone(), order))))
    }

    pub fn move_axis(&self, from: i64, to: i64) -> Result<Self> {
        let mut order: Shape = (0..self.rank() as i64).collect();
        let moved = order.remove(self.axis(from)?);
        order.insert(self.axis(to)?, moved);
        self.transpose(&order)
    }

    /// Swaps the last two axes.
    pub fn matrix_transpose(&self) -> Result<Self> {
        self.move_axis(-1, -2)
    }

    /// One span for each axis.
    pub fn slice(&self, spans: &[Span]) -> Result<Self> {
        let slice = self.slice_for_a_copy(spans)?;
        // This is the only source of negative strides, so no kernel but a copy ever meets one.
        let is_reversed = slice.size() > 0 && spans.iter().any(|span| span.step < 0 && span.len > 1);
        if !quirks::UNSIGNED_STRIDES.needs_detour(is_reversed) {
            return Ok(slice);
        }
        slice.in_stored_order(|view| Ok(kernel!(mlx_contiguous(view.raw(), false))?.drawn_from(view)))
    }

    pub(in crate::mlx) fn in_stored_order(&self, f: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        match &self.lineage().transpose_of {
            Some((source, order)) => f(source)?.transpose(order),
            None => f(self),
        }
    }

    /// Like [`Self::slice`], but always a view. Its strides may be negative, so only a copy may read it.
    pub(super) fn slice_for_a_copy(&self, spans: &[Span]) -> Result<Self> {
        let fits =
            spans.len() == self.rank() && spans.iter().zip(self.shape()).all(|(span, &dim)| span.fits(dim));
        ensure!(fits, "the slice {spans:?} does not fit {self}");
        if *spans == *Span::whole(self.shape()) {
            return Ok(self.clone());
        }
        if spans.iter().any(|span| span.len == 0) {
            return Self::filled(self.dtype(), &spans.iter().map(|span| span.len).collect::<Shape>(), |_| {
                Ok(())
            });
        }
        if let Some((source, order)) = &self.lineage().transpose_of {
            return source
                .slice_for_a_copy(&inverse(order).iter().map(|&axis| spans[axis as usize]).collect_vec())?
                .transpose(order);
        }
        let [start, stop, step] = self.slice_bounds(spans)?;
        let rank = self.rank();
        let slice =
            view!(mlx_slice(self.raw(), start.as_ptr(), rank, stop.as_ptr(), rank, step.as_ptr(), rank))?;
        let mut inner = spans.iter().zip(self.shape()).skip_while(|(span, _)| span.len == 1).skip(1);
        let has_gaps = inner.any(|(span, &dim)| span.len < dim) || spans.iter().any(|span| span.step != 1);
        Ok(slice.drawn_from(self).with_lineage(|lineage| {
            lineage.is_strided = has_gaps || self.lineage().is_strided;
            lineage.is_part_of_buffer = true;
        }))
    }

    /// Non-empty spans as NumPy's starts, stops and steps.
    pub(in crate::mlx) fn slice_bounds(&self, spans: &[Span]) -> Result<[crate::mlx::array::raw::Ints; 3]> {
        let mut bounds: [crate::mlx::array::raw::Ints; 3] = Default::default();
        for (span, dim) in spans.iter().zip(self.shape()) {
            let step = if span.len == 1 { 1 } else { span.step };
            let stop = span.start + (span.len - 1) * step + step.signum();
            // A stop of -1 would count from the end.
            let values = [span.start, if stop < 0 { -dim - 1 } else { stop }, step];
            for (list, value) in bounds.iter_mut().zip(values) {
                list.push(narrow(value)?);
            }
        }
        Ok(bounds)
    }

    /// A span of one axis. With a step of one, it never costs a whole key-value cache.
    pub fn slice_axis(&self, axis: i64, span: Span) -> Result<Self> {
        let index = self.axis(axis)?;
        let is_deferred = self.is_deferred() && span.step == 1;
        if span == Span::new(0, self.shape()[index]) && !is_deferred {
            return Ok(self.clone());
        }
        let mut spans = Span::whole(self.shape());
        spans[index] = span;
        if is_deferred && span.fits(self.shape()[index]) {
            return self.deferred_slice(&spans);
        }
        self.slice(&spans)
    }

    pub fn concat(parts: &[&Self], axis: i64) -> Result<Self> {
        ensure!(!parts.is_empty(), "there is nothing to join");
        let first = parts[0];
        let axis = parts[0].axis(axis)?;
        for part in parts {
            let mut dims = part.shape().iter().zip(first.shape()).enumerate();
            let agrees = part.rank() == first.rank() && dims.all(|(index, (a, b))| index == axis || a == b);
            ensure!(agrees, "cannot join {first} and {part} along axis {axis}");
        }
        narrow(parts.iter().map(|part| part.shape()[axis]).sum())?;
        let parts = parts.iter().copied().filter(|part| part.shape()[axis] > 0).collect_vec();
        if parts.len() <= 1 {
            return Ok((*parts.first().unwrap_or(&first)).clone());
        }
        let order_of = |part: &&Self| part.lineage().transpose_of.as_ref().map(|(_, order)| order.clone());
        if let Ok(Some(order)) = parts.iter().map(order_of).all_equal_value() {
            let sources: Vec<_> = parts.iter().map(|part| part.transpose(&inverse(&order))).try_collect()?;
            return Self::concat(&sources.iter().collect_vec(), order[axis])?.transpose(&order);
        }
        Self::joined(&parts, axis)
    }

    /// Two or more parts that fit together, in a new buffer.
    pub(in crate::mlx) fn joined(parts: &[&Self], axis: usize) -> Result<Self> {
        let joined = match cpu::join(parts, axis)? {
            Some(fast) => fast,
            None => {
                let list = List::new(parts.iter().copied())?;
                kernel!(mlx_concatenate_axis(list.0, axis as i32))?
            }
        };
        Ok(joined.with_lineage(|lineage| lineage.fills_buffer = true))
    }

    /// Adds `(before, after)` elements of `value` to each axis.
    pub fn pad(&self, widths: &[(i64, i64)], value: impl IntoArray) -> Result<Self> {
        let valid =
            widths.len() == self.rank() && widths.iter().all(|&(before, after)| before >= 0 && after >= 0);
        ensure!(valid, "the padding {widths:?} does not fit {self}");
        if widths.iter().all(|&width| width == (0, 0)) {
            return Ok(self.clone());
        }
        let value = value.into_array(self.dtype())?.reshape(&[])?;
        if let Some((source, order)) = &self.lineage().transpose_of {
            let widths = inverse(order).iter().map(|&axis| widths[axis as usize]).collect_vec();
            return source.pad(&widths, value)?.transpose(order);
        }
        let (before, after): (Shape, Shape) = widths.iter().copied().unzip();
        let low = narrow_all(&before)?;
        let high = narrow_all(&after)?;
        let padded: Shape =
            self.shape().iter().zip(widths).map(|(dim, (before, after))| dim + before + after).collect();
        raw_shape(&padded)?;
        if self.size() == 0 {
            return value.broadcast_to(&padded);
        }
        if let Some(fast) = cpu::pad(self, &value, &before, &padded)? {
            return Ok(fast.with_lineage(|lineage| lineage.fills_buffer = true));
        }
        let rank = self.rank();
        let axes = (0..self.rank() as i32).collect_vec();
        let mode = c"constant".as_ptr();
        let padded = kernel!(mlx_pad(
            self.raw(),
            axes.as_ptr(),
            rank,
            low.as_ptr(),
            rank,
            high.as_ptr(),
            rank,
            value.raw(),
            mode
        ))?;
        Ok(padded.with_lineage(|lineage| lineage.fills_buffer = true))
    }

    /// Any view of the row-major elements, with strides counted in elements.
    pub(in crate::mlx) fn strided(&self, dims: &[i64], strides: &[i64]) -> Result<Self> {
        if dims.contains(&0) {
            return Self::empty(self.dtype(), dims);
        }
        let reach: i128 =
            dims.iter().zip(strides).map(|(&dim, &stride)| i128::from(dim - 1) * i128::from(stride)).sum();
        ensure!(
            strides.iter().all(|&stride| stride >= 0) && reach < self.size() as i128,
            "a window reaches past {self}"
        );
        // MLX flattens its operand first, which leaves a broadcast or an evenly stepped slice a view.
        let raw = raw_shape(dims)?;
        let source = self.dense()?;
        view!(mlx_as_strided(source.raw(), raw.as_ptr(), raw.len(), strides.as_ptr(), strides.len(), 0))
    }

    /// The same bytes as another type. If its size differs, the last axis changes to match.
    pub fn bitcast(&self, dtype: DType) -> Result<Self> {
        view!(mlx_view(self.raw(), raw_dtype(dtype)))
    }
}
