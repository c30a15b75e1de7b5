//! All that is known of the job in progress on MLX's thread. The scheduler swaps it with each turn.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use corosensei::Yielder;

use super::ledger::Borrowed;
use super::work::Work;
use crate::ir::Tensor;
use crate::mlx::Array;
use crate::mlx::backend::device::Device;
use crate::sys::mlx::mlx_stream;
use crate::trace::Trace;

#[derive(Default)]
pub struct RunState {
    /// The device that the graph is being built for, and its stream.
    pub device: Option<(Device, mlx_stream)>,
    /// Where the job's events go.
    pub trace: Option<Trace>,
    /// What has been built within the innermost [`recording`].
    pub work: Work,
    /// All that the job's kernels have been built to allocate, and that total at its last two evaluations.
    pub allocated_bytes: u64,
    pub allocated_when_evaluated: [u64; 2],
    /// The caller's memory that the run uses in place.
    pub borrowed: Vec<Borrowed>,
    /// The session whose run this is.
    pub session: Option<u64>,
    /// The scope that new arrays belong to.
    pub scope: Scope,
    /// The scalars that the run has made, which its later steps share. It is `None` outside a run.
    pub scalars: Option<HashMap<Tensor, Array>>,
    /// Whether the process's counters are standing still.
    pub is_uncounted: bool,
    /// Whether only shapes are wanted, so that any evaluation fails.
    pub forbids_evaluation: bool,
    /// Whether the arrays being built are part of a graph that MLX is compiling.
    pub is_compiling: bool,
    /// Whether the device has been given work since it last confirmed that nothing had failed.
    pub is_unconfirmed: bool,
    /// What the session's logger has yet to hear.
    pub warnings: Vec<String>,
    /// The time spent waiting for the device or for other jobs.
    pub waited: Duration,
    /// When the job last got the thread, and how much of its turn it had used by then.
    pub resumed: Option<(Instant, Duration)>,
    /// How the job suspends itself. It lives on the job's own stack.
    pub yielder: Option<*const Yielder<(), ()>>,
}

/// A stretch of building whose arrays may refer to the caller's memory, and so cannot be used outside it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Scope(u64);

impl Scope {
    /// This is the scope of the arrays that refer to nothing of the caller's.
    pub const ANYWHERE: Self = Self(0);

    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

thread_local! {
    static STATE: RefCell<RunState> = RefCell::default();
}

/// `access` must not call back into MLX's layer.
pub fn with<R>(access: impl FnOnce(&mut RunState) -> R) -> R {
    STATE.with_borrow_mut(access)
}

/// The device that the graph is being built for.
pub fn device() -> Device {
    with(|state| state.device).expect("MLX was called off its thread").0
}

/// Gives a field another value for the length of `work`, even if that panics. Also returns the value
/// that the field had at the end.
pub fn replacing<T, R>(field: fn(&mut RunState) -> &mut T, value: T, work: impl FnOnce() -> R) -> (R, T) {
    let swap = |value: T| with(|state| mem::replace(field(state), value));
    let outer = scopeguard::guard_on_unwind(swap(value), |outer| drop(swap(outer)));
    let result = work();
    (result, swap(scopeguard::ScopeGuard::into_inner(outer)))
}

/// Runs `build`, and returns what it left to be done. An enclosing call sees none of that.
pub fn recording<R>(build: impl FnOnce() -> R) -> (R, Work) {
    replacing(|state| &mut state.work, Work::default(), build)
}

pub fn take_warnings() -> Vec<String> {
    with(|state| mem::take(&mut state.warnings))
}
