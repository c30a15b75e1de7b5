//! How an array lies in memory, and the copies for kernels and callers that cannot take it as it is.
//!
//! A transposed array remembers its source. Elementwise work, slices and joins then run in the
//! source's order and transpose their result, so a convolution network stays channels-last from end
//! to end, with no copy between layers, although each node sees channels first.

use anyhow::Result;
use itertools::Itertools;

use crate::ir::Shape;
use crate::ir::shape::{self, Span};
use crate::mlx::Array;
use crate::mlx::array::size;
use crate::mlx::backend::{cpu, quirks};
use crate::sys::mlx::*;

/// CUDA's limit on a grid's second and third axes, which MLX does not check.
const MOST_BLOCKS: i64 = 65535;

/// The kernel for sorted experts on the newest Apple chips counts rows in 16 bits. CUDA's allow more.
pub(in crate::mlx) const MOST_ROWS: i64 = 1 << 15;

/// The fewest columns in one block of CUDA's transposing copy.
const BLOCK_COLUMNS: i64 = 32;

/// The order of axes that undoes `order`.
pub(in crate::mlx) fn inverse(order: &[i64]) -> Shape {
    (0..order.len() as i64).sorted_by_key(|&axis| order[axis as usize]).collect()
}

impl Array {
    /// Applies an elementwise `f` in the memory order of the first full-sized transposed operand.
    pub(in crate::mlx) fn in_memory_order<const N: usize>(
        operands: [&Self; N],
        f: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        let full = operands.iter().try_fold(Shape::new(), |all, one| shape::broadcast(&all, one.shape()))?;
        let mut full_sized = operands.iter().filter(|one| *one.shape() == *full);
        let Some((_, order)) = full_sized.find_map(|one| one.lineage().transpose_of.as_ref()) else {
            let result = Self::fusable(operands, f)?;
            // MLX computes on a broadcast's distinct elements alone, and gives the result its strides.
            let is_strided =
                operands.iter().all(|one| one.lineage().is_strided || one.size() == 1) && result.size() > 1;
            return Ok(if is_strided && result.is_unshared() {
                result.with_lineage(|lineage| lineage.is_strided = true)
            } else {
                result
            });
        };
        let undo = inverse(order);
        let align = |one: &&Self| {
            if one.rank() == 0 { Ok((*one).clone()) } else { one.with_rank(full.len())?.transpose(&undo) }
        };
        let aligned: Vec<_> = operands.iter().map(align).try_collect()?;
        Self::fusable(std::array::from_fn(|index| &aligned[index]), f)?.transpose(order)
    }

    fn is_row_major(&self) -> bool {
        self.is_on_host() || self.lineage().fills_buffer
    }

    /// Whether [`Self::contiguous`] is likely to copy.
    pub fn is_copied_if_delivered(&self) -> bool {
        self.may_need_a_copy() || self.lineage().is_part_of_buffer
    }

    /// Whether the elements are likely not to be row-major.
    pub fn may_need_a_copy(&self) -> bool {
        self.lineage().transpose_of.is_some() || self.lineage().is_strided
    }

    /// Row-major, for a kernel that misreads other strides. That seldom takes a copy, so none is counted.
    pub(in crate::mlx) fn dense(&self) -> Result<Self> {
        if self.is_row_major() {
            Ok(self.clone())
        } else if self.is_too_wide_to_transpose() {
            self.copied()
        } else if let Some(fast) = cpu::row_major(self)? {
            Ok(fast)
        } else {
            view!(mlx_contiguous(self.raw(), false))
        }
    }

    /// The elements in row-major order, in a buffer not much larger than they need.
    pub fn contiguous(&self) -> Result<Self> {
        size::fits_in_memory(self.nbytes())?;
        let is_uncounted_copy = self.lineage().transpose_of.is_some() && !self.is_too_wide_to_transpose();
        if is_uncounted_copy { self.dense()?.launched() } else { self.dense() }
    }

    /// Like [`Self::contiguous`], for a view that is likely to be copied, which is counted.
    pub fn detached(&self) -> Result<Self> {
        if self.is_row_major() || self.is_kv_cache() {
            return Ok(self.clone());
        }
        self.dense()?.launched()
    }

    pub(in crate::mlx) fn is_too_wide_to_transpose(&self) -> bool {
        let columns = || self.shape().iter().skip_while(|&&dim| dim == 1).skip(1).product::<i64>();
        let is_wide = self.lineage().transpose_of.is_some() && columns() > MOST_BLOCKS * BLOCK_COLUMNS;
        quirks::TRANSPOSE_WIDTH_LIMIT.needs_detour(is_wide)
    }

    /// Whether the elements are known to be row-major, and as aligned as a GPU's kernels assume.
    fn is_aligned(&self) -> bool {
        self.is_row_major() || self.is_kv_cache()
    }

    /// For GPU kernels that go wrong on a slice, which [`Self::dense`] may leave where it is.
    pub(in crate::mlx) fn aligned(&self) -> Result<Self> {
        if self.is_aligned() { Ok(self.clone()) } else { self.copied() }
    }

    /// Some kernels load several elements at a time without checking their alignment, and need this.
    pub(in crate::mlx) fn with_aligned_loads(&self) -> Result<Self> {
        if quirks::ALIGNED_LOADS.needs_detour(!self.is_aligned()) { self.copied() } else { Ok(self.clone()) }
    }

    /// Notes that this update or reshape of `original` has its buffer, or a new one like it.
    pub(in crate::mlx) fn laid_out_like(self, original: &Self) -> Self {
        self.with_lineage(|lineage| {
            lineage.fills_buffer = original.is_row_major();
            lineage.is_part_of_buffer = original.lineage().is_part_of_buffer;
        })
    }

    /// MLX's own copy shares the buffer, but a join never does. Not for scalars.
    pub(in crate::mlx) fn copied(&self) -> Result<Self> {
        let mut no_rows = Shape::from_slice(self.shape());
        no_rows[0] = 0;
        Self::joined(&[self, &Self::empty(self.dtype(), &no_rows)?], 0)
    }

    /// Whether a sort or a gathered product of `count` rows needs [`Self::in_batches`].
    pub(in crate::mlx) fn needs_batches(count: usize) -> bool {
        quirks::ROW_LIMIT.needs_detour(count > MOST_ROWS as usize)
    }

    /// Applies `f` to spans of as many of `rows` as every GPU takes, and joins the results.
    pub(in crate::mlx) fn in_batches(rows: i64, f: impl Fn(Span) -> Result<Self>) -> Result<Self> {
        let batch = |first: i64| f(Span::new(first, MOST_ROWS.min(rows - first)));
        let results: Vec<_> = (0..rows).step_by(MOST_ROWS as usize).map(batch).try_collect()?;
        Self::concat(&results.iter().collect_vec(), 0)
    }
}
