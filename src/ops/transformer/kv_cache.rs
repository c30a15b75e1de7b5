//! Writing new rows into a key-value cache, and `TensorScatter`, which does only that.

use crate::mlx::Patch;
use crate::ops::common::runs;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[op("TensorScatter", 24.., tensor_scatter)];

/// Which of one batch entry's new rows go where in a cache.
#[derive(Clone, Copy, PartialEq)]
pub struct Write {
    pub position: i64,
    pub rows: Span,
}

/// `cache` with rows of `new` written along `axis`. The first axis is the batch, and `writes` has one for
/// each entry, or several such lists one after the other.
pub fn write_rows(cache: &Array, new: &Array, axis: i64, writes: &[Write]) -> Result<Array> {
    let index = cache.axis(axis)?;
    let capacity = cache.shape()[index];
    let fits = new.rank() == cache.rank() && *new.shape_with(index, capacity) == *cache.shape();
    ensure!(fits, "the cache {cache} does not fit the new rows {new}");
    let mut patches = Vec::new();
    for list in writes.chunks(cache.dim(0)?.max(1) as usize) {
        // Neighbours that write alike share a kernel.
        for (write, entry, entries) in runs(list) {
            let Write { position, rows } = *write;
            ensure!(
                position >= 0 && position <= capacity - rows.len,
                "a cache of {capacity} rows has no room for {} at write index {position}",
                rows.len
            );
            let mut start = Shape::from_elem(0, cache.rank());
            start[0] = entry;
            start[index] = position;
            let rows = new.slice_axis(0, Span::new(entry, entries))?.slice_axis(axis, rows)?;
            patches.push(Patch { start, rows });
        }
    }
    cache.with_patches(patches)
}

fn tensor_scatter(node: &mut Binder) -> Bound {
    let cache = node.tensor(0, ANY)?;
    let update = node.tensor(1, ANY)?;
    let positions = node.optional_ints(2)?;
    let axis = node.attr_or("axis", -2)?;
    let wraps = node.choice("mode", &[("linear", false), ("circular", true)])?;
    let lowering = node.computes(move |frame| {
        let cache = &frame[cache];
        let update = &frame[update];
        let index = cache.axis(axis)?;
        let batch = cache.dim(0)?;
        let capacity = cache.dim(axis)?;
        let length = update.dim(axis)?;
        ensure!(index > 0, "the axis cannot be the batch's");
        let mut dims = Shape::from_slice(cache.shape());
        dims[index] = length.min(capacity);
        ensure!(update.shape() == &*dims, "the update {update} does not fit the cache {cache}");
        let positions = frame.get(positions).cloned().unwrap_or_else(|| vec![0; batch as usize]);
        ensure!(positions.len() as i64 == batch, "there must be a write index for each of {batch} sequences");

        let mut writes = Vec::new();
        let mut wrapped_writes = Vec::new();
        for &given in &positions {
            let position = if wraps && given > 0 { given % capacity.max(1) } else { given };
            let unwrapped = if wraps { length.min(capacity.saturating_sub(position)) } else { length };
            writes.push(Write { position, rows: Span::new(0, unwrapped) });
            wrapped_writes.push(Write { position: 0, rows: Span::new(unwrapped, length - unwrapped) });
        }
        if wraps {
            writes.extend(wrapped_writes);
        }
        Ok(write_rows(cache, update, axis, &writes)?.reporting_to(cache))
    })?;
    Ok(lowering.updating(cache, 0))
}
