//! Running the graph that has been built.

use std::cell::Cell;

use anyhow::{Result, ensure};

use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::array::List;
use crate::mlx::backend::device;
use crate::mlx::backend::imitation;
use crate::mlx::compile::graph;
use crate::mlx::runtime::counters;
use crate::mlx::runtime::memory;
use crate::sys::mlx::*;
use crate::trace;

thread_local! {
    static FORBIDDEN: Cell<bool> = const { Cell::new(false) };
    /// Whether the device has been given work since it last confirmed that nothing had failed.
    static UNCONFIRMED: Cell<bool> = const { Cell::new(false) };
}

/// False inside [`without_evaluating`].
pub(in crate::mlx) fn is_allowed() -> bool {
    !FORBIDDEN.get()
}

fn begin(arrays: &[&Array]) -> Result<List> {
    graph::note(|effects| effects.unrepeatable = true);
    ensure!(is_allowed(), "the value depends on data");
    counters::EVALUATIONS.add(1);
    UNCONFIRMED.set(true);
    imitation::note_evaluation();
    List::new(arrays.iter().copied())
}

fn timed(name: &'static str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let _span = trace::span(name);
    let outcome = counters::evaluating(work);
    match outcome {
        Ok(()) => memory::trace_counters(),
        Err(_) => abandon(),
    }
    outcome
}

/// Computes the arrays, and waits until the device has confirmed all of its work so far. After a
/// failure MLX reports the arrays as done, so discard them.
pub fn eval(arrays: &[&Array]) -> Result<()> {
    let list = begin(arrays)?;
    timed("evaluate", || {
        call!(mlx_eval(list.0))?;
        synchronize()
    })
}

/// Stands for an evaluation in flight without holding any of its buffers.
pub struct Ticket(Array);

/// Starts computing the arrays.
pub fn eval_async(arrays: &[&Array]) -> Result<Ticket> {
    // All arrays of one evaluation become ready together, so a scalar can stand for the rest.
    let scalar = Array::scalar(DType::Bool, false)?;
    let ticket = view!(mlx_copy(scalar.raw()))?;
    let list = begin(&[arrays, &[&ticket]].concat())?;
    timed("submit", || call!(mlx_async_eval(list.0)))?;
    Ok(Ticket(ticket))
}

impl Ticket {
    /// The results may still be garbage: only [`eval`] and [`synchronize`] are sure to report a failure.
    pub fn wait(self) -> Result<()> {
        timed("wait", || call!(mlx_array_eval(self.0.raw())))
    }
}

/// Waits for all work on the device, and collects any failure that nobody has seen yet.
///
/// Waiting for an array is not enough. A GPU signals that it is ready before MLX's completion handlers
/// have recorded that an earlier command buffer failed.
pub fn synchronize() -> Result<()> {
    if !UNCONFIRMED.replace(false) {
        return Ok(());
    }
    let outcome = call!(mlx_synchronize(device::stream()?));
    imitation::late_failure().and(outcome)
}

/// Waits out the work of a run that has failed already, so that none of it can fail the next one.
pub(in crate::mlx) fn abandon() {
    if let Err(error) = synchronize() {
        log::debug!("discarded with a failed run: {error:#}");
    }
}

/// Runs `work` for the shapes that it builds: any evaluation in it fails, and nothing is counted.
pub fn without_evaluating<R>(work: impl FnOnce() -> R) -> R {
    struct Allow(bool);
    impl Drop for Allow {
        fn drop(&mut self) {
            FORBIDDEN.set(self.0);
        }
    }
    let _allow = Allow(FORBIDDEN.replace(true));
    counters::uncounted(work)
}
