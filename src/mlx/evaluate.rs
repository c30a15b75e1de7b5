//! Running the graph that has been built.

use std::cell::Cell;

use anyhow::{Result, ensure};

use super::array::List;
use super::{Array, device, memory, replay, tally};
use crate::ir::DType;
use crate::sys::mlx::*;
use crate::trace;

thread_local! {
    static FORBIDDEN: Cell<bool> = const { Cell::new(false) };
}

/// False inside [`without_evaluating`].
pub(super) fn is_allowed() -> bool {
    !FORBIDDEN.get()
}

fn begin(arrays: &[&Array]) -> Result<List> {
    replay::note(|effects| effects.unrepeatable = true);
    ensure!(is_allowed(), "the value depends on data");
    tally::EVALUATIONS.add(1);
    List::new(arrays.iter().copied())
}

fn timed(name: &'static str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let _span = trace::span(name);
    tally::evaluating(work).inspect(|()| memory::trace_counters())
}

/// Computes the arrays and waits. After a failure MLX reports them as done, so discard them.
pub fn eval(arrays: &[&Array]) -> Result<()> {
    let list = begin(arrays)?;
    timed("evaluate", || call!(mlx_eval(list.0)))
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
    pub fn wait(self) -> Result<()> {
        timed("wait", || call!(mlx_array_eval(self.0.raw())))
    }
}

/// Waits for all work on the device, and collects any failure that nobody has seen yet.
pub(super) fn synchronize() -> Result<()> {
    call!(mlx_synchronize(device::stream()?))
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
    tally::uncounted(work)
}
