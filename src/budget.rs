//! MLX's process-wide memory budgets, and what keeps its buffer cache in check without one.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Once, PoisonError};

use anyhow::{Context, Result};

use crate::mlx::memory::{self, Limit};

/// The budgets in force, by `Limit`. A session's end does not reset them.
static IN_FORCE: Mutex<[Option<usize>; 3]> = Mutex::new([None; 3]);

/// The sum of every live [`BufferCacheShare`].
static CACHE_NEEDED: AtomicUsize = AtomicUsize::new(0);

/// A cache this small is not worth emptying.
const SMALL_CACHE: usize = 16 << 20;

pub fn in_force(limit: Limit) -> Option<usize> {
    IN_FORCE.lock().unwrap_or_else(PoisonError::into_inner)[limit as usize]
}

/// Applies all of `budgets` or none. Call it on MLX's thread.
pub fn apply(budgets: &[(Limit, usize)]) -> Result<()> {
    apply_with(budgets, memory::set_limit)?;
    let mut in_force = IN_FORCE.lock().unwrap_or_else(PoisonError::into_inner);
    budgets.iter().for_each(|&(limit, bytes)| in_force[limit as usize] = Some(bytes));
    in_force[Limit::Memory as usize].into_iter().for_each(memory::keep_to);
    Ok(())
}

/// `set` returns the value that it replaced.
fn apply_with(budgets: &[(Limit, usize)], mut set: impl FnMut(Limit, usize) -> Result<usize>) -> Result<()> {
    let mut replaced = Vec::new();
    for &(limit, bytes) in budgets {
        match set(limit, bytes) {
            Ok(previous) => {
                log::debug!("{limit} limit: {bytes} bytes, was {previous}");
                replaced.push((limit, previous));
            }
            Err(error) => {
                for (limit, previous) in replaced.into_iter().rev() {
                    set(limit, previous).with_context(|| format!("cannot restore {limit}_limit_bytes"))?;
                    log::debug!("{limit} limit: restored to {previous} bytes");
                }
                let advice = match limit {
                    Limit::Wired => {
                        "wired memory needs macOS 15 or later and must fit the system's wired limit \
                         (sysctl iogpu.wired_limit_mb)"
                    }
                    Limit::Cache | Limit::Memory => "try a smaller value",
                };
                return Err(
                    error.context(format!("the device refused {limit}_limit_bytes={bytes}; {advice}"))
                );
            }
        }
    }
    Ok(())
}

/// Lets freed buffers pile up as Metal's default does, unless there is a cache budget.
pub fn imitate_gpu_buffer_cache() -> Result<()> {
    static ONCE: Once = Once::new();
    let mut outcome = Ok(0);
    if in_force(Limit::Cache).is_none() {
        let all_of_memory = memory::memory_limit()?;
        ONCE.call_once(|| outcome = memory::set_limit(Limit::Cache, all_of_memory));
    }
    outcome.map(drop)
}

/// How much of MLX's buffer cache one partition's runs need: the most that one of them has added.
#[derive(Default)]
pub struct BufferCacheShare(Cell<usize>);

impl BufferCacheShare {
    /// Measures `run`, then empties the cache if it is well past what all sessions need.
    pub fn measure<R>(&self, run: impl FnOnce() -> Result<R>) -> Result<R> {
        let before = memory::cache_bytes()?;
        let outcome = run();
        let more = memory::cache_bytes()?.saturating_sub(before).saturating_sub(self.0.get());
        self.0.set(self.0.get() + more);
        CACHE_NEEDED.fetch_add(more, Ordering::Relaxed);
        trim_buffer_cache()?;
        outcome
    }
}

impl Drop for BufferCacheShare {
    fn drop(&mut self) {
        CACHE_NEEDED.fetch_sub(self.0.get(), Ordering::Relaxed);
        // The next load or run tries again, and reports a failure.
        if let Err(error) = trim_buffer_cache() {
            log::debug!("cannot empty MLX's cache: {error:#}");
        }
    }
}

pub fn trim_buffer_cache() -> Result<()> {
    let cached = memory::cache_bytes()?;
    let needed = CACHE_NEEDED.load(Ordering::Relaxed);
    if in_force(Limit::Cache).is_none() && cached > SMALL_CACHE.max(needed + needed / 2) {
        log::debug!("emptying a cache of {cached} bytes; runs need {needed}");
        memory::clear_cache()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn a_refusal_restores_what_was_applied_and_gives_advice() {
        let mut device = [1, 2, 3];
        let budgets = [(Limit::Cache, 20), (Limit::Memory, 30), (Limit::Wired, 99)];
        let error = apply_with(&budgets, |limit, bytes| {
            ensure!(bytes < 50, "too large");
            Ok(std::mem::replace(&mut device[limit as usize], bytes))
        });
        assert_eq!(device, [1, 2, 3]);
        let message = format!("{:#}", error.unwrap_err());
        assert!(
            ["wired_limit_bytes=99", "macOS 15", "too large"].iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
}
