//! A cache that holds little more than a local layer's window, and drops its oldest rows to make room.

use super::core::Extent;
use crate::mlx::Patch;
use crate::ops::common::runs;
use crate::ops::prelude::*;

#[derive(Clone, Copy)]
pub struct SlidingCache {
    capacity: i64,
    /// How many rows go at once.
    stride: i64,
}

/// The rows that some neighbours in the batch attend to, as they are stored.
pub struct Resident {
    pub rows: Array,
    /// The position of the first row.
    pub start: i64,
}

impl SlidingCache {
    pub fn new(capacity: i64, window: i64) -> Result<Self> {
        ensure!(capacity >= window, "a cache of {capacity} rows cannot hold a window of {window}");
        Ok(Self { capacity, stride: capacity - window + 1 })
    }

    /// The position in the cache's first row once there have been `total` tokens.
    fn start(&self, total: i64) -> i64 {
        ((total - self.capacity).max(0) + self.stride - 1) / self.stride * self.stride
    }

    /// The cache after a step, and what each run of equal extents attends to.
    pub fn advance(&self, past: &Array, new: &Array, extents: &[Extent]) -> Result<(Array, Vec<Resident>)> {
        let fits = *new.shape_with(2, self.capacity) == *past.shape();
        ensure!(fits, "the cache {past} does not fit the new rows {new}");
        let mut patches = Vec::new();
        let mut staged = Vec::new();
        for (&Extent { first, keys }, entry, entries) in runs(extents) {
            let entries = Span::new(entry, entries);
            let old_start = self.start(first);
            let new_start = self.start(keys);
            // A layer that shares another's cache finds it updated already.
            if new.dim(2)? == 0 {
                let oldest_seen = first - (self.capacity - self.stride);
                ensure!(new_start <= oldest_seen.max(0), "the cache has dropped keys that the queries see");
                staged.push(None);
                continue;
            }
            let rows = new.slice_axis(0, entries)?.slice_axis(2, Span::new(0, keys - first))?;
            if old_start == new_start {
                patches.push(Patch { start: Shape::from_slice(&[entry, 0, first - old_start, 0]), rows });
                staged.push(None);
                continue;
            }
            // The step's first queries may still see rows that it drops.
            let held = past.slice_axis(2, Span::new(0, first - old_start))?.slice_axis(0, entries)?;
            let all = Array::concat(&[&held, &rows], 2)?;
            let rows = all.slice_axis(2, Span::new(new_start - old_start, keys - new_start))?;
            patches.push(Patch { start: Shape::from_slice(&[entry, 0, 0, 0]), rows });
            staged.push(Some(Resident { rows: all, start: old_start }));
        }
        let in_use = extents.iter().map(|extent| extent.keys).max().unwrap_or(0);
        past.note_rows_in_use(in_use, self.capacity);
        let present = past.with_patches(patches)?;
        let mut resident = Vec::new();
        for ((extent, entry, entries), staged) in runs(extents).zip(staged) {
            let start = self.start(extent.keys);
            let in_cache = || Resident::of(&present, Span::new(entry, entries), start, extent.keys - start);
            resident.push(staged.map_or_else(in_cache, Ok)?);
        }
        Ok((present, resident))
    }
}

impl Resident {
    /// The first `count` rows of some entries in a cache.
    pub fn of(cache: &Array, entries: Span, start: i64, count: i64) -> Result<Self> {
        Ok(Self { rows: cache.slice_axis(2, Span::new(0, count))?.slice_axis(0, entries)?, start })
    }

    /// The rows from position `low` on.
    pub fn starting_at(&self, low: i64) -> Result<Array> {
        let skipped = low - self.start;
        self.rows.slice_axis(2, Span::new(skipped, self.rows.dim(2)? - skipped))
    }
}
