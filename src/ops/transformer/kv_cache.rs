//! `TensorScatter`: the standard's update of a cache.

use crate::mlx::Patch;
use crate::ops::common::runs;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[op("TensorScatter", 24.., tensor_scatter)];

fn tensor_scatter(node: &mut Binder) -> Bound {
    let (cache, update, positions) = (node.tensor(0, ANY)?, node.tensor(1, ANY)?, node.optional_ints(2)?);
    let (axis, wraps) =
        (node.attr_or("axis", -2)?, node.choice("mode", &[("linear", false), ("circular", true)])?);
    let lowering = node.computes(move |frame| {
        let (cache, update) = (&frame[cache], &frame[update]);
        let (index, batch, capacity, length) =
            (cache.axis(axis)?, cache.dim(0)?, cache.dim(axis)?, update.dim(axis)?);
        ensure!(index > 0, "the axis cannot be the batch's");
        let mut dims = Shape::from_slice(cache.shape());
        dims[index] = length.min(capacity);
        ensure!(update.shape() == &*dims, "the update {update} does not fit the cache {cache}");
        let positions = frame.get(positions).cloned().unwrap_or_else(|| vec![0; batch as usize]);
        ensure!(positions.len() as i64 == batch, "there must be a write index for each of {batch} sequences");

        let mut patches = Vec::new();
        for (&position, entry, entries) in runs(&positions) {
            let fits = position >= 0 && (wraps || position <= capacity - length);
            ensure!(fits, "a cache of {capacity} rows has no room for {length} at write index {position}");
            let (rows, position) = (update.part(0, entry, entries)?, position % capacity.max(1));
            let unwrapped = length.min(capacity - position);
            for (position, from, count) in [(position, 0, unwrapped), (0, unwrapped, length - unwrapped)] {
                let mut start = Shape::from_elem(0, cache.rank());
                (start[0], start[index]) = (entry, position);
                patches.push(Patch { start, rows: rows.part(axis, from, count)? });
            }
        }
        cache.with_patches(patches)
    })?;
    Ok(lowering.updating(cache, 0))
}
