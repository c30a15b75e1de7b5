//! Keeps the caller's memory out of MLX's figures, which on Metal count whatever is wrapped.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use crate::sys::mlx::*;

pub(super) fn read(counter: unsafe extern "C" fn(*mut usize) -> i32) -> Result<usize> {
    let mut bytes = 0;
    call!(counter(&mut bytes))?;
    Ok(bytes)
}

/// What turns MLX's figures into ours, which leave out the caller's memory on every back end.
pub(super) struct Ledger {
    pub memory_limit: Option<usize>,
    pub borrowed_bytes: usize,
    /// How much MLX counts for that as if it were its own.
    pub miscounted_bytes: usize,
    /// The peak up to when that last changed.
    pub earlier_peak: usize,
}

pub(super) fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> =
        Mutex::new(Ledger { memory_limit: None, borrowed_bytes: 0, miscounted_bytes: 0, earlier_peak: 0 });
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Ledger {
    pub fn peak_bytes(&self) -> Result<usize> {
        Ok(read(mlx_get_peak_memory)?.saturating_sub(self.miscounted_bytes).max(self.earlier_peak))
    }

    fn set_miscounted(&mut self, bytes: usize) -> Result<()> {
        if bytes == self.miscounted_bytes {
            return Ok(());
        }
        self.earlier_peak = self.peak_bytes()?;
        call!(mlx_reset_peak_memory())?;
        self.miscounted_bytes = bytes;
        match self.memory_limit {
            Some(limit) => call!(mlx_set_memory_limit(&mut 0, limit.saturating_add(bytes))),
            None => Ok(()),
        }
    }
}

/// Some of the caller's memory, which MLX may use until this is dropped.
pub struct Borrowed {
    bytes: usize,
    miscounted_bytes: usize,
}

impl Borrowed {
    /// Call it before MLX wraps the memory, and counts `miscounted_bytes` for it.
    pub fn new(bytes: usize, miscounted_bytes: usize) -> Result<Self> {
        let mut ledger = ledger();
        let total = ledger.miscounted_bytes + miscounted_bytes;
        ledger.set_miscounted(total)?;
        ledger.borrowed_bytes += bytes;
        Ok(Self { bytes, miscounted_bytes })
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let mut ledger = ledger();
        ledger.borrowed_bytes -= self.bytes;
        let total = ledger.miscounted_bytes - self.miscounted_bytes;
        if let Err(error) = ledger.set_miscounted(total) {
            log::debug!("cannot correct MLX's memory counters: {error:#}");
        }
    }
}
