//! Running the graph that has been built.

use anyhow::{Result, ensure};

use super::{address_space, counters, events, memory, state};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::array::list::List;
use crate::mlx::backend::{imitation, stream};
use crate::sys::mlx::*;

fn begin(arrays: &[&Array]) -> Result<List> {
    let recent_bytes = state::with(|state| {
        state.work.effects.is_unrepeatable = true;
        ensure!(!state.forbids_evaluation, "the value depends on data");
        // The evaluation before this one may have left out the step that called for it.
        let [earlier, last] = state.allocated_when_evaluated;
        state.allocated_when_evaluated = [last, state.allocated_bytes];
        Ok(state.allocated_bytes.saturating_sub(earlier))
    })?;
    if !address_space::has_room(recent_bytes) {
        synchronize()?;
        memory::clear_cache()?;
        address_space::ensure_room(recent_bytes)?;
    }
    state::with(|state| state.is_unconfirmed = true);
    counters::EVALUATIONS.add(1);
    imitation::note_evaluation();
    List::new(arrays.iter().copied())
}

fn timed(name: &'static str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let _span = events::span(name);
    let outcome = counters::waiting(work);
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
        // Waiting for the arrays only after the device has confirmed them spares one wake-up.
        call!(mlx_async_eval(list.0))?;
        synchronize()?;
        call!(mlx_eval(list.0))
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
    if !state::with(|state| std::mem::take(&mut state.is_unconfirmed)) {
        return Ok(());
    }
    let outcome = call!(mlx_synchronize(stream::current()?));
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
    state::replacing(|state| &mut state.forbids_evaluation, true, || counters::uncounted(work)).0
}
