//! Shares MLX's one thread: a long job steps aside between steps while others wait.
//!
//! Each job is a coroutine with a stack of its own, so that it can be suspended in the middle of a loop.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};

use super::state::{self, RunState};
use super::work::Effort;
use super::{counters, eval};
use crate::mlx::backend::{quirks, stream};

pub type Job = Box<dyn FnOnce() + Send>;

pub type SessionId = u64;

/// What is known of a job before it starts.
#[derive(Clone, Copy, Default)]
pub struct Urgency {
    pub session: Option<SessionId>,
    /// How long it took last time, if that was short enough to overtake other jobs.
    pub short_time: Option<Duration>,
}

/// Most runs end within one turn, and so never hold their activations alongside another's.
const TURN: Duration = Duration::from_millis(100);

/// Even a job that short ones overtake gets this long at a time.
const LEAST_TURN: Duration = Duration::from_millis(2);

/// For this long after a short run, other sessions expect another.
const STAYS_ACTIVE: Duration = Duration::from_secs(1);

/// This is address space only, until it is used.
const STACK_BYTES: usize = 64 << 20;

/// How many jobs were submitted and have not ended.
pub static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
/// How many short jobs have yet to start.
static SHORT_WAITING: AtomicUsize = AtomicUsize::new(0);
/// The last two sessions to have had a short run, the latest first, and when they did.
static SHORT_RUNS: Mutex<[Option<(SessionId, Instant)>; 2]> = Mutex::new([None; 2]);
pub static EXITING: AtomicBool = AtomicBool::new(false);

/// A job that has started, with its state while another has the turn.
struct Task {
    coroutine: Coroutine<(), (), (), DefaultStack>,
    state: RunState,
    /// How much of its turn it has used.
    used: Duration,
}

enum Waiting {
    New(Job, Urgency),
    Started(Box<Task>),
}

impl Task {
    fn new(job: Job, urgency: Urgency, stack: DefaultStack) -> Self {
        let coroutine = Coroutine::with_stack(stack, |yielder, ()| {
            state::with(|state| state.yielder = Some(yielder));
            job();
        });
        Self {
            coroutine,
            state: RunState { session: urgency.session, ..RunState::default() },
            used: Duration::ZERO,
        }
    }

    /// Returns whether the task has more to do.
    fn take_turn(&mut self) -> bool {
        let resumed = Instant::now();
        self.state.resumed = Some((resumed, self.used));
        state::with(|state| mem::swap(state, &mut self.state));
        let outcome = self.coroutine.resume(());
        state::with(|state| mem::swap(state, &mut self.state));
        self.used += resumed.elapsed();
        outcome == CoroutineResult::Yield(())
    }
}

/// The caller's thread calls this before it sends a job.
pub fn announce(urgency: Urgency) {
    if urgency.short_time.is_none() {
        return;
    }
    SHORT_WAITING.fetch_add(1, Ordering::Relaxed);
    let mut runs = SHORT_RUNS.lock().unwrap_or_else(PoisonError::into_inner);
    if runs[0].map(|(session, _)| session) != urgency.session {
        runs[1] = runs[0];
    }
    runs[0] = urgency.session.map(|session| (session, Instant::now()));
}

/// Runs jobs for ever. Those dropped unrun, at exit or for want of a stack, fail for their callers.
pub fn serve(queue: Receiver<(Job, Urgency)>) {
    let mut line = VecDeque::new();
    let mut spare_stack = None;
    let start = |job, urgency, spare: &mut Option<_>| {
        let stack = spare.take().or_else(|| DefaultStack::new(STACK_BYTES).ok())?;
        Some(Box::new(Task::new(job, urgency, stack)))
    };
    loop {
        let first = if line.is_empty() { queue.recv().ok() } else { None };
        // Those that arrive meanwhile wait for the next round, so that a long job always gets on.
        let arrived: Vec<_> = first.into_iter().chain(queue.try_iter()).collect();
        if EXITING.load(Ordering::Acquire) {
            // The exit handler waits on a job of its own, so the suspended ones end before that does.
            for waiting in line.drain(..) {
                if let Waiting::Started(mut task) = waiting {
                    while task.take_turn() {}
                }
            }
            continue;
        }
        for (job, urgency) in arrived {
            if urgency.short_time.is_none() {
                line.push_back(Waiting::New(job, urgency));
                continue;
            }
            SHORT_WAITING.fetch_sub(1, Ordering::Relaxed);
            if let Some(task) = start(job, urgency, &mut spare_stack) {
                line.extend(advance(task, &mut spare_stack).map(Waiting::Started));
            }
        }
        let next = match line.pop_front() {
            Some(Waiting::New(job, urgency)) => start(job, urgency, &mut spare_stack),
            Some(Waiting::Started(task)) => Some(task),
            None => None,
        };
        match next.and_then(|task| advance(task, &mut spare_stack)) {
            Some(task) if task.used < TURN => line.push_front(Waiting::Started(task)),
            Some(mut task) => {
                task.used = Duration::ZERO;
                line.push_back(Waiting::Started(task));
            }
            None => {}
        }
    }
}

/// Gives the task back if it has more to do.
fn advance(mut task: Box<Task>, spare_stack: &mut Option<DefaultStack>) -> Option<Box<Task>> {
    if task.take_turn() {
        return Some(task);
    }
    *spare_stack = Some(task.coroutine.into_stack());
    None
}

/// Whether the running job should call [`step_aside`].
pub fn turn_is_over() -> bool {
    if UNFINISHED.load(Ordering::Relaxed) <= 1 {
        return false;
    }
    let Some((resumed, used)) = state::with(|state| state.resumed) else { return false };
    let elapsed = resumed.elapsed();
    used + elapsed > TURN || elapsed > LEAST_TURN && SHORT_WAITING.load(Ordering::Relaxed) > 0
}

/// How much the running job may have in one evaluation, while another session is making short runs.
pub fn quota() -> Option<Effort> {
    let ours = state::with(|state| state.session)?;
    let runs = *SHORT_RUNS.lock().unwrap_or_else(PoisonError::into_inner);
    let (_, when) = runs.into_iter().flatten().find(|&(session, _)| session != ours)?;
    // It is about 5 ms for two processor cores. That a GPU does ten times as much is an estimate.
    let operations = if quirks::SLOW_ARITHMETIC.is_present() { 750_000_000 } else { 5_000_000_000 };
    (when.elapsed() < STAYS_ACTIVE).then_some(Effort::of_operations(operations))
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
