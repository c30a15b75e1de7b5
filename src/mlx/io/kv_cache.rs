//! Key-value caches: large buffers of the caller's, of which a run reads the part in use and replaces a few rows.
//!
//! MLX writes the rows in place where it can. Otherwise an update stays unevaluated: readers take
//! the part that they need with [`Array::slice_axis`], and the host stores the rows after the run. Neither
//! way touches the rest of the buffer.

use std::cell::Cell;
use std::rc::Rc;
use std::{ptr, slice};

use anyhow::Result;
use itertools::{Itertools, izip};

use crate::ir::shape::Span;
use crate::ir::{DType, Shape};
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, CallerMemory, Memory};

/// MLX overwrites an array only if its buffer is at most this much larger. The whole pages that
/// Metal wraps can exceed that.
const MOST_DONATED_SLACK: usize = 16 << 10;

/// A cache is mostly unused if it has this many times the rows that are in use.
const MOSTLY_UNUSED: i64 = 4;

/// Whether one of a partition's caches was mostly unused in its last run. The next run goes by that, since
/// it must choose between wrapping and copying before any step says how many rows it reads.
#[derive(Clone, Default)]
pub struct CacheUsage(Rc<Cell<bool>>);

/// New elements, and the index of the first of them in the cache.
#[derive(Clone)]
pub struct Patch {
    pub start: Shape,
    pub rows: Array,
}

pub(in crate::mlx) enum KvCache {
    /// Wrapped, and MLX overwrites it once nothing else holds it.
    Writable,
    /// Wrapped, at this address, but MLX would copy all of it to update it.
    ReadOnly(*const u8),
    /// At this address, where the device cannot reach. Evaluating the array copies all of it.
    Remote(*const u8),
    /// One of the last two with new rows. Evaluating the array copies all of it.
    Patched(Array, Vec<Patch>),
}

/// Calls `copy` with the offset of each run of bytes that `spans` cover in a row-major `dims`, the
/// offset in a row-major array of those elements alone, and the length.
fn for_each_run(dims: &[i64], spans: &[Span], dtype: DType, mut copy: impl FnMut(usize, usize, usize)) {
    let inner = (0..dims.len()).rfind(|&axis| spans[axis].len != dims[axis]).unwrap_or(0);
    let stride = dims[inner + 1..].iter().product::<i64>() as usize * dtype.size();
    let length = spans[inner].len as usize * stride;
    let outer = spans[..inner].iter().map(|span| span.start..span.start + span.len);
    for (run, index) in outer.multi_cartesian_product().enumerate() {
        let row =
            index.iter().chain([&spans[inner].start]).zip(dims).fold(0, |flat, (at, dim)| flat * dim + at);
        copy(row as usize * stride, run * length, length);
        counters::COPIED_BYTES.add(length);
    }
}

impl Patch {
    fn spans(&self) -> Vec<Span> {
        self.start.iter().zip(self.rows.shape()).map(|(&start, &len)| Span::new(start, len)).collect()
    }

    /// The part within `spans`, placed relative to them.
    fn clipped(&self, spans: &[Span]) -> Result<Self> {
        let mut start = Shape::new();
        let mut kept = Vec::new();
        for (&first, &len, span) in izip!(&self.start, self.rows.shape(), spans) {
            let low = first.max(span.start);
            let high = (first + len).min(span.start + span.len);
            start.push(low - span.start);
            kept.push(Span::new(low - first, (high - low).max(0)));
        }
        Ok(Self { start, rows: self.rows.slice(&kept)? })
    }

    /// Writes the evaluated rows into `target`, which holds a cache of `dims`.
    pub fn store(&self, dims: &[i64], target: Memory) -> Result<()> {
        let rows = self.rows.to_tensor()?;
        for_each_run(dims, &self.spans(), self.rows.dtype(), |to, from, length| {
            let source = &rows.bytes()[from..][..length];
            let target = &target[to..][..length];
            // SAFETY: both have this length, and cells may be written.
            unsafe { ptr::copy(source.as_ptr(), target.as_ptr().cast_mut().cast(), length) };
        });
        Ok(())
    }
}

impl<'a> CallerMemory<'a> {
    /// Like [`Self::borrow`], for an input that the run updates.
    pub fn kv_cache(
        &self,
        dtype: DType,
        dims: &[i64],
        memory: Memory<'a>,
        usage: &CacheUsage,
    ) -> Result<Array> {
        if dtype.bits() < 8 || dims.is_empty() || memory.is_empty() {
            return self.copy(dtype, dims, memory);
        }
        let address = memory.as_ptr().cast();
        let is_cheaper_to_copy = usage.0.take() && quirks::WIRES_WRAPPED_PAGES.is_present();
        let wrapped = if is_cheaper_to_copy { None } else { self.wrap(dtype, dims, memory)? };
        let (array, cache) = match wrapped {
            Some((array, span)) if span <= memory.len() + MOST_DONATED_SLACK => (array, KvCache::Writable),
            Some((array, _)) => (array, KvCache::ReadOnly(address)),
            None => (self.copy_on_demand(dtype, dims, memory)?, KvCache::Remote(address)),
        };
        Ok(array.with_lineage(|lineage| {
            lineage.kv_cache = Some(cache);
            lineage.cache_usage = Some(usage.clone());
        }))
    }
}

impl Array {
    /// Notes that this run reads only `rows` of a cache's `capacity`.
    pub fn note_rows_in_use(&self, rows: i64, capacity: i64) {
        if let Some(usage) = &self.lineage().cache_usage {
            usage.0.set(rows.saturating_mul(MOSTLY_UNUSED) <= capacity);
        }
    }

    /// Lets a later step, which reads this updated cache, note the rows in use of `past`.
    pub fn reporting_to(self, past: &Self) -> Self {
        match &past.lineage().cache_usage {
            // A cache without new rows is `past` itself.
            Some(usage) if self.lineage().cache_usage.is_none() && self.is_unshared() => {
                self.with_lineage(|lineage| lineage.cache_usage = Some(usage.clone()))
            }
            _ => self,
        }
    }

    fn with_each(&self, patches: &[Patch]) -> Result<Self> {
        let mut written = patches.iter().filter(|patch| patch.rows.size() > 0);
        written.try_fold(self.clone(), |cache, patch| cache.with_slice(&patch.spans(), &patch.rows))
    }

    /// A cache with new rows. Read it through [`Self::slice_axis`].
    pub fn with_patches(&self, mut patches: Vec<Patch>) -> Result<Self> {
        patches.retain(|patch| patch.rows.size() > 0);
        match self.lineage().kv_cache {
            Some(KvCache::Writable) => counters::unallocated(|| self.with_each(&patches)),
            Some(KvCache::ReadOnly(_) | KvCache::Remote(_)) if !patches.is_empty() => {
                let whole = counters::unallocated(|| counters::uncounted(|| self.with_each(&patches)))?;
                Ok(whole.with_lineage(|lineage| {
                    lineage.kv_cache = Some(KvCache::Patched(self.clone(), patches));
                    lineage.fills_buffer = false;
                }))
            }
            _ => self.with_each(&patches),
        }
    }

    /// Whether this is a cache that it would cost a whole copy to evaluate.
    pub(in crate::mlx) fn is_deferred(&self) -> bool {
        matches!(self.lineage().kv_cache, Some(KvCache::Patched(..) | KvCache::Remote(_)))
    }

    /// The part of a deferred cache within `spans`, which fit it and have steps of one.
    pub(in crate::mlx) fn deferred_slice(&self, spans: &[Span]) -> Result<Self> {
        match &self.lineage().kv_cache {
            Some(KvCache::Patched(cache, patches)) => {
                let clipped: Vec<_> = patches.iter().map(|patch| patch.clipped(spans)).try_collect()?;
                cache.deferred_slice(spans)?.with_each(&clipped)
            }
            &Some(KvCache::Remote(address)) if spans.iter().all(|span| span.len > 0) => {
                self.assert_in_scope();
                // SAFETY: the caller's memory outlasts this array's scope, and nothing writes the bytes during the run.
                let source = unsafe { slice::from_raw_parts(address, self.nbytes()) };
                Self::filled(self.dtype(), &spans.iter().map(|span| span.len).collect::<Shape>(), |bytes| {
                    for_each_run(self.shape(), spans, self.dtype(), |from, to, length| {
                        bytes[to..][..length].copy_from_slice(&source[from..][..length]);
                    });
                    Ok(())
                })
            }
            _ => self.slice(spans),
        }
    }

    /// What to evaluate in this array's place, before anyone has asked for all of it.
    pub fn worth_evaluating(&self) -> impl Iterator<Item = &Self> {
        let (whole, patches) = match &self.lineage().kv_cache {
            Some(KvCache::Patched(_, patches)) => (None, patches.as_slice()),
            // An evaluation holds its arrays until the device gets to it, and MLX copies a held buffer
            // to update it.
            Some(_) => (None, [].as_slice()),
            None => (Some(self), [].as_slice()),
        };
        whole.into_iter().chain(patches.iter().map(|patch| &patch.rows))
    }

    /// The row-major rows that make `target` equal to this array, if it holds the rest already.
    pub fn patches_for(&self, target: Memory) -> Result<Option<Vec<Patch>>> {
        let (cache, patches) = match &self.lineage().kv_cache {
            Some(KvCache::Patched(cache, patches)) => (cache, patches.as_slice()),
            _ => (self, [].as_slice()),
        };
        let is_target =
            |address| ptr::eq(address, target.as_ptr().cast::<u8>()) && target.len() == self.nbytes();
        if !matches!(cache.lineage().kv_cache, Some(KvCache::ReadOnly(at) | KvCache::Remote(at)) if is_target(at))
        {
            return Ok(None);
        }
        let row_major =
            |patch: &Patch| Ok(Patch { start: patch.start.clone(), rows: patch.rows.contiguous()? });
        patches.iter().map(row_major).collect::<Result<_>>().map(Some)
    }
}
