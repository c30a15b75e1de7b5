//! MLX's process-wide memory counters and limits.

use std::fmt;

use anyhow::Result;

use super::events;
use super::ledger::{ledger, read};
use crate::mlx::backend::quirks;
use crate::sys::mlx::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Wired,
    Cache,
    Memory,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Sets a limit and returns the one before. Call it on MLX's thread, between evaluations.
pub fn set_limit(limit: Limit, bytes: usize) -> Result<usize> {
    let mut previous = 0;
    match limit {
        Limit::Wired => call!(mlx_set_wired_limit(&mut previous, bytes)),
        Limit::Cache => call!(mlx_set_cache_limit(&mut previous, bytes)),
        Limit::Memory => {
            let miscounted = ledger().miscounted_bytes;
            call!(mlx_set_memory_limit(&mut previous, bytes.saturating_add(miscounted)))
        }
    }?;
    Ok(previous)
}

/// Has runs keep to a memory limit that MLX has accepted.
pub fn keep_to(limit: usize) {
    ledger().memory_limit = Some(limit);
}

pub fn limit() -> Option<u64> {
    ledger().memory_limit.map(|bytes| bytes as u64)
}

/// How much more may be allocated, if there is a limit.
pub fn room() -> Option<u64> {
    Some(limit()?.saturating_sub(active_bytes().ok()? as u64))
}

/// Has MLX allocate as little ahead of the device as it can in `evaluate`, if that takes `bytes` for which
/// the limit has no room. MLX waits only once it is past its own limit, and would pass ours by a buffer.
pub fn sparingly<R>(bytes: u64, evaluate: impl FnOnce() -> Result<R>) -> Result<R> {
    let Some(limit) = limit().filter(|_| room().is_some_and(|room| bytes > room)) else {
        return evaluate();
    };
    set_limit(Limit::Memory, active_bytes()?.min(limit as usize))?;
    let outcome = evaluate();
    set_limit(Limit::Memory, limit as usize)?;
    outcome
}

pub fn clear_cache() -> Result<()> {
    call!(mlx_clear_cache())
}

// The counters belong to MLX's allocator, which all threads share, so once MLX has started, any
// thread may read them without waiting for a run.

pub fn active_bytes() -> Result<usize> {
    let ledger = ledger();
    Ok(read(mlx_get_active_memory)?.saturating_sub(ledger.miscounted_bytes))
}

pub fn peak_bytes() -> Result<usize> {
    ledger().peak_bytes()
}

/// The caller's memory that runs in progress use in place.
pub fn borrowed_bytes() -> usize {
    ledger().borrowed_bytes
}

pub fn cache_bytes() -> Result<usize> {
    read(mlx_get_cache_memory)
}

/// Adds a point to the trace's memory graph, if there is a trace.
pub fn trace_counters() {
    events::counter(
        "memory",
        || serde_json::json!({ "active_bytes": active_bytes().ok(), "cache_bytes": cache_bytes().ok() }),
    );
}

pub fn memory_limit() -> Result<usize> {
    read(mlx_get_memory_limit)
}

pub fn reset_peak() -> Result<()> {
    let mut ledger = ledger();
    ledger.earlier_peak = 0;
    call!(mlx_reset_peak_memory())
}

/// Whether what MLX allocates unseen, a megabyte or two on a GPU, could be over a fifth of these bytes.
pub fn hidden_scratch_matters(planned_bytes: u64) -> bool {
    quirks::HIDDEN_SCRATCH.is_present() && planned_bytes < 10 << 20
}
