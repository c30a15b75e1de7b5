//! The memory statistics that C and Python read.

use crate::budget;
use crate::mlx::memory::{self, Limit};
use crate::mlx::{self};
use anyhow::Result;

/// `OrtMlxBudget` in the C header.
#[repr(C)]
pub struct Budget {
    is_set: bool,
    bytes: u64,
}

/// `OrtMlxMemoryStats` in the C header.
#[repr(C)]
pub struct MemoryStats {
    active_bytes: u64,
    peak_bytes: u64,
    cache_bytes: u64,
    budgets: [Budget; 3],
}

impl MemoryStats {
    pub fn now() -> Result<Self> {
        mlx::ensure_started()?;
        let budgets = [Limit::Wired, Limit::Cache, Limit::Memory].map(budget::in_force);
        Ok(Self {
            active_bytes: memory::active_bytes()? as u64,
            peak_bytes: memory::peak_bytes()? as u64,
            cache_bytes: memory::cache_bytes()? as u64,
            budgets: budgets
                .map(|bytes| Budget { is_set: bytes.is_some(), bytes: bytes.unwrap_or(0) as u64 }),
        })
    }
}
