//! Counts the work handed to MLX, which predicts GPU time where none can be measured.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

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

/// Every counter, by its public name. New ones go at the end.
pub static COUNTERS: &[(&CStr, &Counter)] = &[
    (c"kernels", &KERNELS),
    (c"evaluations", &EVALUATIONS),
    (c"read_backs", &READ_BACKS),
    (c"copied_bytes", &COPIED_BYTES),
    (c"build_nanoseconds", &BUILD_NANOSECONDS),
    (c"expansion_nanoseconds", &EXPANSION_NANOSECONDS),
    (c"retraces", &RETRACES),
];

/// What the kernels built since [`take_built`] will allocate.
#[derive(Clone, Copy, Default)]
pub struct Built {
    pub total_bytes: u64,
    pub largest_bytes: u64,
}

thread_local! {
    static PAUSED: Cell<bool> = const { Cell::new(false) };
    static BUILT: Cell<Built> = Cell::default();
    static EVALUATING: Cell<Duration> = Cell::default();
}

impl Counter {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub(in crate::mlx) fn add(&self, amount: usize) {
        if !PAUSED.get() {
            self.0.fetch_add(amount as u64, Ordering::Relaxed);
        }
    }
}

/// Records memory that a kernel will allocate, for its result or for its own use.
pub(in crate::mlx) fn allocates(bytes: usize) {
    let (built, bytes) = (BUILT.get(), bytes as u64);
    let total_bytes = built.total_bytes.saturating_add(bytes);
    BUILT.set(Built { total_bytes, largest_bytes: built.largest_bytes.max(bytes) });
}

pub fn built() -> Built {
    BUILT.get()
}

pub fn take_built() -> Built {
    BUILT.take()
}

/// Runs `work` without moving the counters. Its memory is still recorded.
pub fn uncounted<R>(work: impl FnOnce() -> R) -> R {
    struct Resume(bool);
    impl Drop for Resume {
        fn drop(&mut self) {
            PAUSED.set(self.0);
        }
    }
    let _resume = Resume(PAUSED.replace(true));
    work()
}

/// Counts all that `work` builds as the one kernel that a GPU would launch for it.
pub(in crate::mlx) fn as_one_kernel<R>(work: impl FnOnce() -> R) -> R {
    KERNELS.add(1);
    uncounted(work)
}

/// Runs `work` without recording its memory: its results reuse a buffer, or are never evaluated.
pub(in crate::mlx) fn unallocated<R>(work: impl FnOnce() -> R) -> R {
    let before = BUILT.get();
    let result = work();
    BUILT.set(before);
    result
}

/// Adds its lifetime to [`BUILD_NANOSECONDS`], less the evaluations within it.
pub struct BuildClock(Instant);

impl BuildClock {
    pub fn start() -> Self {
        EVALUATING.take();
        Self(Instant::now())
    }
}

impl Drop for BuildClock {
    fn drop(&mut self) {
        BUILD_NANOSECONDS.add(self.0.elapsed().saturating_sub(EVALUATING.take()).as_nanos() as usize);
    }
}

/// Stops the [`BuildClock`] for `work`, during which other runs may use theirs.
pub(in crate::mlx) fn evaluating<R>(work: impl FnOnce() -> R) -> R {
    let (start, before) = (Instant::now(), EVALUATING.get());
    let result = work();
    EVALUATING.set(before + start.elapsed());
    result
}

/// Runs `call`, which builds one node on a GPU and a whole formula on the CPU.
pub(in crate::mlx) fn expanding<R>(call: impl FnOnce() -> R) -> R {
    let start = quirks::SPELLED_OUT_CALLS.is_present().then(Instant::now);
    let result = call();
    EXPANSION_NANOSECONDS.add(start.map_or(0, |start| start.elapsed().as_nanos() as usize));
    result
}
