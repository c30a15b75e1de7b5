//! MLX's process-wide memory counters and limits.

use std::fmt;

use anyhow::Result;

use super::events;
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
        Limit::Memory => call!(mlx_set_memory_limit(&mut previous, bytes)),
    }?;
    Ok(previous)
}

pub fn clear_cache() -> Result<()> {
    call!(mlx_clear_cache())
}

// The counters belong to MLX's allocator, which all threads share, so once MLX has started, any
// thread may read them without waiting for a run.

fn read(counter: unsafe extern "C" fn(*mut usize) -> i32) -> Result<usize> {
    let mut bytes = 0;
    call!(counter(&mut bytes))?;
    Ok(bytes)
}

pub fn active_bytes() -> Result<usize> {
    read(mlx_get_active_memory)
}

pub fn peak_bytes() -> Result<usize> {
    read(mlx_get_peak_memory)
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
    call!(mlx_reset_peak_memory())
}
