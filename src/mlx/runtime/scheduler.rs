//! Shares MLX's one thread: a long job steps aside between steps while others wait.
//!
//! Each job runs on a stack of its own, so that it can be suspended in the middle of a loop.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::mlx::Device;
use crate::mlx::backend::device;
use crate::mlx::runtime::counters;
use crate::mlx::runtime::eval;

pub(in crate::mlx) type Job = Box<dyn FnOnce() + Send>;
type Task = Coroutine<(), (), (), DefaultStack>;

/// Most runs end within one turn, and so never hold their activations alongside another's.
const TURN: Duration = Duration::from_millis(100);

/// Address space only, until it is used.
const STACK_BYTES: usize = 64 << 20;

/// Jobs that were submitted and have not ended.
pub(in crate::mlx) static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
pub(in crate::mlx) static EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(std::ptr::null()) };
    static TURN_BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Runs jobs for ever. Those dropped unrun, at exit or for want of a stack, fail for their callers.
pub(in crate::mlx) fn serve(queue: Receiver<Job>) {
    let (mut suspended, mut spare_stack) = (VecDeque::<Task>::new(), None);
    loop {
        let arrived: Vec<_> = if suspended.is_empty() {
            queue.recv().into_iter().collect()
        } else {
            queue.try_iter().collect()
        };
        for job in arrived {
            if EXITING.load(Ordering::Acquire) {
                // The exit handler waits on a job of its own, so the suspended ones end before that does.
                suspended.drain(..).for_each(|mut task| while give_turn(&mut task) {});
            } else if let Some(stack) = spare_stack.take().or_else(|| DefaultStack::new(STACK_BYTES).ok()) {
                let mut task = Task::with_stack(stack, |yielder, ()| {
                    YIELDER.set(yielder);
                    job();
                });
                if give_turn(&mut task) {
                    suspended.push_back(task)
                } else {
                    spare_stack = Some(task.into_stack())
                }
            }
        }
        if let Some(mut task) = suspended.pop_front()
            && give_turn(&mut task)
        {
            suspended.push_back(task);
        }
    }
}

/// Returns whether the task has more to do.
fn give_turn(task: &mut Task) -> bool {
    TURN_BEGAN.set(Some(Instant::now()));
    let outcome = task.resume(());
    YIELDER.set(std::ptr::null());
    outcome == CoroutineResult::Yield(())
}

/// Whether the running job should call [`step_aside`].
pub fn turn_is_over() -> bool {
    UNFINISHED.load(Ordering::Relaxed) > 1 && TURN_BEGAN.get().is_some_and(|began| began.elapsed() > TURN)
}

/// Lets the other jobs have a turn. Call it outside any trace.
pub fn step_aside() -> Result<()> {
    // Otherwise a failure of ours could surface in their work, and ours would go on unaware.
    counters::evaluating(eval::synchronize)?;
    let yielder = YIELDER.get();
    // SAFETY: it is null or was set by the running task, on whose stack the yielder lives.
    let running = unsafe { yielder.as_ref() }.context("no job is running")?;
    // Coming back out of this selects our device again.
    device::with(Device::current(), || {
        counters::evaluating(|| running.suspend(()));
        Ok(())
    })?;
    YIELDER.set(yielder);
    ensure!(!EXITING.load(Ordering::Acquire), "the process is exiting");
    Ok(())
}
