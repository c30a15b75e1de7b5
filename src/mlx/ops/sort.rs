//! Sorting and searching along an axis.

use anyhow::{Result, ensure};

use super::parameters::Extreme;
use crate::ir::shape::Span;
use crate::ir::{DType, Shape, Tensor};
use crate::mlx::backend::cpu;
use crate::mlx::{Array, Reduction, fused};
use crate::sys::mlx::*;

/// The elements for which one stands in the first round of a search for a few extremes.
const BLOCK: i64 = 64;

impl Array {
    /// The indices that put `axis` in ascending order. The sort is stable, and NaN comes last.
    pub fn argsort(&self, axis: i64) -> Result<Self> {
        let axis = self.axis(axis)?;
        if self.size() == 0 {
            return Self::full(self.shape(), DType::I32, 0);
        }
        let len = self.shape()[axis];
        if let Some(fast) = cpu::top(self, Extreme::Smallest, len, axis)? {
            return Ok(fast);
        }
        if Self::needs_batches(self.size() / len as usize) {
            let last = self.move_axis(axis as i64, -1)?;
            let rows = last.reshape(&[-1, len])?;
            let order = Self::in_batches(rows.dim(0)?, |span| rows.slice_axis(0, span)?.argsort(1))?;
            return order.reshape(last.shape())?.move_axis(-1, axis as i64);
        }
        // Metal steps from row to row by one stride, which mixes up those of a transpose or a broadcast.
        let rows = self.dense()?;
        kernel!(mlx_argsort_axis(rows.raw(), axis as i32))?.bitcast(DType::I32)
    }

    /// The first or `last` index of the extreme along `axis`, which stays, with size one.
    pub fn index_of(&self, extreme: Extreme, axis: i64, last: bool) -> Result<Self> {
        let length = self.dim(axis)?;
        let index = self.axis(axis)?;
        ensure!(length > 0, "axis {axis} is empty");
        if self.size() == 0 {
            let mut dims = Shape::from_slice(self.shape());
            dims[index] = 1;
            return Self::full(&dims, DType::U32, 0);
        }
        if last {
            let from_end = self.backwards(axis)?.index_of(extreme, axis, false)?;
            return Self::scalar(DType::U32, length - 1)?.sub(from_end);
        }
        if let Some(fast) = cpu::index_of(self, extreme, index)? {
            return Ok(fast);
        }
        let function = if extreme == Extreme::Largest { mlx_argmax_axis } else { mlx_argmin_axis };
        kernel!(function(self.raw(), index as i32, true))
    }

    /// The `count` most extreme elements in order, and their indices. Ties go to the lower index, and
    /// NaN is the largest value.
    pub fn top(&self, extreme: Extreme, count: i64, axis: i64) -> Result<(Self, Self)> {
        let length = self.dim(axis)?;
        ensure!((0..=length).contains(&count), "cannot take {count} elements from an axis of {length}");
        let index = self.axis(axis)?;
        // Exports sort a batch's lengths, and a batch is often one. Guards can check these on the host.
        if (length, count) == (1, 1) && self.size() <= Tensor::SMALL {
            return Ok((self.clone(), Self::filled(DType::I64, self.shape(), |_| Ok(()))?));
        }
        // A block's minimum would be NaN if it held one, although NaN is the largest value.
        let blocks_can_stand = extreme == Extreme::Largest || !self.dtype().is_float();
        let is_few = count > 0 && self.size() > 0 && length >= 4096.max(4 * BLOCK * count);
        let indices = match cpu::top(self, extreme, count, index)? {
            Some(fast) => fast,
            None if is_few && blocks_can_stand => {
                self.move_axis(axis, -1)?.top_by_blocks(extreme, count)?.move_axis(-1, axis)?
            }
            None => self.top_by_sorting(extreme, count, axis)?,
        };
        if indices.size() == 0 {
            return Ok((Self::full(indices.shape(), self.dtype(), 0)?, indices));
        }
        Ok((self.take_along_unguarded(&indices, index)?, indices))
    }

    fn top_by_sorting(&self, extreme: Extreme, count: i64, axis: i64) -> Result<Self> {
        if extreme == Extreme::Smallest {
            return self.argsort(axis)?.slice_axis(axis, Span::new(0, count));
        }
        // The sort is ascending and stable, and negating would misplace NaN and the least integer.
        let last = self.dim(axis)? - 1;
        let order = self.backwards(axis)?.argsort(axis)?;
        Self::scalar(DType::I32, last)?
            .sub(order.slice_axis(axis, Span { start: last, len: count, step: -1 })?)
    }

    /// For the last axis. The best `count` elements lie in the blocks that have the `count` best extremes,
    /// so only those are sorted.
    fn top_by_blocks(&self, extreme: Extreme, count: i64) -> Result<Self> {
        let length = self.dim(-1)?;
        let rows = self.reshape(&[-1, length])?;
        let reduction = if extreme == Extreme::Largest { Reduction::Max } else { Reduction::Min };
        // The padding comes last, and so loses every tie.
        let padded =
            rows.pad(&[(0, 0), (0, (-length).rem_euclid(BLOCK))], reduction.identity(self.dtype()))?;
        let blocks = padded.reshape(&[rows.dim(0)?, -1, BLOCK])?;
        let best = blocks.reduce(reduction, &[2], false)?.top_by_sorting(extreme, count, 1)?;
        let chosen = best.take_along_unguarded(&best.argsort(1)?, 1)?.unsqueeze(2)?;
        let places = chosen.mul(BLOCK)?.add(Self::iota(BLOCK, DType::I32)?)?.flatten_from(1)?;
        let winners = padded.take_along_unguarded(&places, 1)?.top_by_sorting(extreme, count, 1)?;
        places.take_along_unguarded(&winners, 1)?.reshape(&self.shape_with(self.rank() - 1, count))
    }

    fn backwards(&self, axis: i64) -> Result<Self> {
        let len = self.dim(axis)?;
        self.slice_axis(axis, Span { start: len - 1, len, step: -1 })?.dense()
    }

    /// For each element, the entry of `values` beside the equal one of `keys`, or else their one extra,
    /// last entry. The keys ascend, with NaN last, and NaN equals NaN.
    pub fn map_keys(&self, keys: &Self, values: &Self) -> Result<Self> {
        let [count] = keys.dims()?;
        ensure!(values.shape() == [count + 1], "the values {values} do not fit the keys {keys}");
        if self.size() == 0 || count == 0 {
            return values.pick(0, 1, |_| count)?.reshape(&[])?.broadcast_to(self.shape());
        }
        if let Some(found) = cpu::find_keys(self, keys)? {
            return values.take_unguarded(&found, 0);
        }
        let nearest = kernel!(mlx_searchsorted(keys.raw(), self.raw(), c"left".as_ptr()))?;
        let nearest = nearest.bitcast(DType::I32)?.minimum(count - 1)?;
        let key = kernel!(mlx_take(keys.raw(), nearest.raw()))?;
        let found = fused([self, &key, &nearest], |x| {
            let both_nan = x[0].not_equal(&x[0])?.and(x[1].not_equal(&x[1])?)?;
            x[2].keep_where(&x[0].equal(&x[1])?.or(both_nan)?, -1)
        })?;
        kernel!(mlx_take(values.raw(), found.raw()))
    }
}
