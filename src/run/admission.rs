//! Under a memory limit, a run waits until there is room for it beside those in progress.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Runs that together need no more than this share of the limit start at any time.
const SMALL_SHARE: u64 = 16;

struct Queue {
    /// The numbers of the runs that wait, in the order in which they came.
    waiting: VecDeque<u64>,
    next_number: u64,
    /// What the small runs in progress may need.
    small_bytes: u64,
    has_large_run: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { waiting: VecDeque::new(), next_number: 0, small_bytes: 0, has_large_run: false });
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A run's place, until it is dropped. One thread builds for all runs, so large ones gain nothing from
/// being in progress together, and would only add up their memory.
pub enum Admission {
    Small(u64),
    Large,
}

impl Admission {
    /// Blocks the calling thread. `need` is the most that the run will allocate, if that is known.
    pub fn wait(limit: u64, need: Option<u64>) -> Self {
        let mut queue = queue();
        let number = queue.next_number;
        queue.next_number += 1;
        queue.waiting.push_back(number);
        let admission = loop {
            if let Some(need) =
                need.filter(|need| queue.small_bytes.saturating_add(*need) <= limit / SMALL_SHARE)
            {
                queue.small_bytes += need;
                break Self::Small(need);
            }
            if !queue.has_large_run && queue.waiting.front() == Some(&number) {
                queue.has_large_run = true;
                break Self::Large;
            }
            queue = CHANGED.wait(queue).unwrap_or_else(PoisonError::into_inner);
        };
        queue.waiting.retain(|&other| other != number);
        CHANGED.notify_all();
        admission
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        match *self {
            Self::Small(need) => queue().small_bytes -= need,
            Self::Large => queue().has_large_run = false,
        }
        CHANGED.notify_all();
    }
}
