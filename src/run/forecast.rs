//! What a partition's next run will cost, going by its last.

use std::time::Duration;

use anyhow::Result;

use super::admission::Admission;
use crate::mlx::memory;
use crate::mlx::scheduler::{SessionId, Urgency};

/// A run that takes no longer than this overtakes longer ones.
const SHORT: Duration = Duration::from_millis(25);

pub struct Spent {
    pub time: Duration,
    /// All that the run allocated, which bounds what it needed at once.
    pub bytes: u64,
}

#[derive(Default)]
pub struct Forecast {
    last: Option<Spent>,
    /// The sizes of the last run's inputs, if it ran under a memory limit.
    last_input_bytes: Option<Vec<usize>>,
}

impl Forecast {
    /// Calls `run` once the memory limit has room for it. `input_bytes` gives the size of each input.
    pub fn admit(
        &mut self,
        session: SessionId,
        input_bytes: impl FnOnce() -> Result<Vec<usize>>,
        run: impl FnOnce(Urgency) -> Result<Spent>,
    ) -> Result<()> {
        let last = self.last.take();
        let last_sizes = self.last_input_bytes.take();
        let mut _admission = None;
        if let Some(limit) = memory::limit() {
            let sizes = input_bytes()?;
            let is_no_larger =
                last_sizes.is_some_and(|last| sizes.iter().zip(last).all(|(&now, then)| now <= then));
            _admission =
                Some(Admission::wait(limit, last.as_ref().filter(|_| is_no_larger).map(|last| last.bytes)));
            self.last_input_bytes = Some(sizes);
        }
        let time = last.map(|last| last.time).filter(|&time| time <= SHORT);
        self.last = Some(run(Urgency { session: Some(session), short_time: time })?);
        Ok(())
    }
}
