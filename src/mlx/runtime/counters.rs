//! Counts the work handed to MLX, which predicts GPU time where none can be measured.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::state;
use super::work::{Allocations, Effort};
use crate::mlx::backend::quirks;

/// A running total for the whole process.
pub struct Counter(AtomicU64);

/// MLX calls that launch a kernel; views do not.
pub static KERNELS: Counter = Counter::new();
pub static EVALUATIONS: Counter = Counter::new();
/// Waits in mid-run for a value that the host needs.
pub static READ_BACKS: Counter = Counter::new();
/// Bytes copied between the caller's memory and MLX's.
pub static COPIED_BYTES: Counter = Counter::new();
/// Time spent binding inputs and building graphs, but not evaluating them.
pub static BUILD_NANOSECONDS: Counter = Counter::new();
/// The part of that in which MLX's CPU back end spelled out fused calls. On a GPU each is one node.
pub static EXPANSION_NANOSECONDS: Counter = Counter::new();
/// Segments traced for the compile cache.
pub static RETRACES: Counter = Counter::new();
/// Nodes that sessions compiled, and nodes that they left to another provider.
pub static CLAIMED_NODES: Counter = Counter::new();
pub static REFUSED_NODES: Counter = Counter::new();

/// Every counter, by its public name. New ones go at the end.
pub static COUNTERS: &[(&CStr, &Counter)] = &[
    (c"kernels", &KERNELS),
    (c"evaluations", &EVALUATIONS),
    (c"read_backs", &READ_BACKS),
    (c"copied_bytes", &COPIED_BYTES),
    (c"build_nanoseconds", &BUILD_NANOSECONDS),
    (c"expansion_nanoseconds", &EXPANSION_NANOSECONDS),
    (c"retraces", &RETRACES),
    (c"claimed_nodes", &CLAIMED_NODES),
    (c"refused_nodes", &REFUSED_NODES),
];

impl Counter {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Counts something outside a run, from any thread.
    pub fn add_at_load(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub(in crate::mlx) fn add(&self, amount: usize) {
        if !state::with(|state| state.is_uncounted) {
            self.0.fetch_add(amount as u64, Ordering::Relaxed);
        }
    }
}

/// Counts MLX calls that launch a kernel.
pub(in crate::mlx) fn launches(kernels: u64) {
    state::with(|state| {
        state.work.calls += kernels;
        state.work.effort = state.work.effort + Effort::of_calls(kernels);
        if !state.is_uncounted {
            state.work.kernels += kernels;
            KERNELS.0.fetch_add(kernels, Ordering::Relaxed);
        }
    });
}

/// Records memory that a kernel will allocate, for its result or for its own use.
pub(in crate::mlx) fn allocates(bytes: usize) {
    state::with(|state| {
        state.allocated_bytes = state.allocated_bytes.saturating_add(bytes as u64);
        state.work.effort = state.work.effort + Effort::of_bytes(bytes as u64);
        let allocations = &mut state.work.allocations;
        allocations.total_bytes = allocations.total_bytes.saturating_add(bytes as u64);
        allocations.largest_bytes = allocations.largest_bytes.max(bytes as u64);
    });
}

/// Records a kernel's arithmetic, where that outweighs its reading and writing: `each` operations, `count` times.
pub(in crate::mlx) fn performs(each: usize, count: usize) {
    let effort = Effort::of_operations(each.saturating_mul(count) as u64);
    state::with(|state| state.work.effort = state.work.effort + effort);
}

/// All that the job's kernels have been built to allocate.
pub fn allocated_bytes() -> u64 {
    state::with(|state| state.allocated_bytes)
}

/// Runs `work` without moving the counters. Its memory is still recorded.
pub fn uncounted<R>(work: impl FnOnce() -> R) -> R {
    state::replacing(|state| &mut state.is_uncounted, true, work).0
}

/// Counts all that `work` builds as the one kernel that a GPU would launch for it.
pub(in crate::mlx) fn as_one_kernel<R>(work: impl FnOnce() -> R) -> R {
    launches(1);
    uncounted(work)
}

/// Runs `work` without recording its memory, because its results reuse a buffer or are never evaluated.
pub(in crate::mlx) fn unallocated<R>(work: impl FnOnce() -> R) -> R {
    let allocated_bytes = allocated_bytes();
    let effort = state::with(|state| state.work.effort);
    let result = state::replacing(|state| &mut state.work.allocations, Allocations::default(), work).0;
    state::with(|state| {
        state.allocated_bytes = allocated_bytes;
        state.work.effort = effort;
    });
    result
}

/// Adds the time that `work` takes to [`BUILD_NANOSECONDS`], less what it spends waiting.
pub fn building<R>(work: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let (result, waited) = state::replacing(|state| &mut state.waited, Duration::ZERO, work);
    BUILD_NANOSECONDS.add(start.elapsed().saturating_sub(waited).as_nanos() as usize);
    result
}

/// Leaves the time that `work` takes out of [`building`]. Calls to this must not nest.
pub(in crate::mlx) fn waiting<R>(work: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let result = work();
    state::with(|state| state.waited += start.elapsed());
    result
}

/// Runs `call`, which builds one node on a GPU and a whole formula on the CPU.
pub(in crate::mlx) fn expanding<R>(call: impl FnOnce() -> R) -> R {
    if !quirks::SPELLED_OUT_CALLS.is_present() {
        return call();
    }
    let start = Instant::now();
    let result = call();
    EXPANSION_NANOSECONDS.add(start.elapsed().as_nanos() as usize);
    result
}
