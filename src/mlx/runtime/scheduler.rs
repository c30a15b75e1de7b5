//! Shares MLX's one thread: a long job steps aside between steps while others wait.
//!
//! Each job is a coroutine with a stack of its own, so that it can be suspended in the middle of a loop.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};

use super::state::{self, RunState};
use super::{counters, eval};
use crate::mlx::backend::stream;

pub type Job = Box<dyn FnOnce() + Send>;

/// Most runs end within one turn, and so never hold their activations alongside another's.
const TURN: Duration = Duration::from_millis(100);

/// This is address space only, until it is used.
const STACK_BYTES: usize = 64 << 20;

/// How many jobs were submitted and have not ended.
pub static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
pub static EXITING: AtomicBool = AtomicBool::new(false);

/// A job that has started, with its state while another has the turn.
struct Task {
    coroutine: Coroutine<(), (), (), DefaultStack>,
    state: RunState,
}

impl Task {
    fn new(job: Job, stack: DefaultStack) -> Self {
        let coroutine = Coroutine::with_stack(stack, |yielder, ()| {
            state::with(|state| state.yielder = Some(yielder));
            job();
        });
        Self { coroutine, state: RunState::default() }
    }

    /// Returns whether the task has more to do.
    fn take_turn(&mut self) -> bool {
        self.state.turn_began = Some(Instant::now());
        state::with(|state| mem::swap(state, &mut self.state));
        let outcome = self.coroutine.resume(());
        state::with(|state| mem::swap(state, &mut self.state));
        outcome == CoroutineResult::Yield(())
    }
}

/// Runs jobs for ever. Those dropped unrun, at exit or for want of a stack, fail for their callers.
pub fn serve(queue: Receiver<Job>) {
    let mut suspended = VecDeque::<Task>::new();
    let mut spare_stack = None;
    loop {
        let arrived: Vec<_> = if suspended.is_empty() {
            queue.recv().into_iter().collect()
        } else {
            queue.try_iter().collect()
        };
        for job in arrived {
            if EXITING.load(Ordering::Acquire) {
                // The exit handler waits on a job of its own, so the suspended ones end before that does.
                for mut task in suspended.drain(..) {
                    while task.take_turn() {}
                }
            } else if let Some(stack) = spare_stack.take().or_else(|| DefaultStack::new(STACK_BYTES).ok()) {
                let mut task = Task::new(job, stack);
                if task.take_turn() {
                    suspended.push_back(task);
                } else {
                    spare_stack = Some(task.coroutine.into_stack());
                }
            }
        }
        if let Some(mut task) = suspended.pop_front()
            && task.take_turn()
        {
            suspended.push_back(task);
        }
    }
}

/// Whether the running job should call [`step_aside`].
pub fn turn_is_over() -> bool {
    UNFINISHED.load(Ordering::Relaxed) > 1
        && state::with(|state| state.turn_began).is_some_and(|began| began.elapsed() > TURN)
}

/// Lets the other jobs have a turn.
pub fn step_aside() -> Result<()> {
    // MLX's own record of the graph that it is compiling belongs to the thread.
    ensure!(!state::with(|state| state.is_compiling), "cannot step aside while compiling");
    let yielder = state::with(|state| state.yielder).context("no job is running")?;
    counters::waiting(|| {
        // Otherwise a failure of ours could surface in their work, and ours would go on unaware.
        eval::synchronize()?;
        // SAFETY: the running job set it, and it lives on that job's stack.
        unsafe { &*yielder }.suspend(());
        stream::select_again()
    })?;
    ensure!(!EXITING.load(Ordering::Acquire), "the process is exiting");
    Ok(())
}
