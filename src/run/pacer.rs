//! Decides when the graph built so far is handed to the device.
//!
//! MLX allocates for everything that it has been given, however far behind the device is. Handing
//! over a window at a time, and waiting for the one before, keeps the device busy and memory bounded.

use std::mem;

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::mlx::{self, Array, Check, Effort, Ticket, memory, scheduler};

/// Bytes of results in one evaluation, unless a single step has more.
const WINDOW: u64 = 16 << 20;

/// Even a step on scalars takes memory for its part of the graph.
pub(super) fn step_cost(bytes: u64) -> u64 {
    bytes.max(4 << 10)
}

/// A check, with the label of the node that raised it.
type Raised = (Check, String);

pub(super) struct Pacer {
    limit: Option<u64>,
    pending_bytes: u64,
    pending_effort: Effort,
    pending_checks: Vec<Raised>,
    adopted: Vec<Array>,
    in_flight: Option<(Ticket, Vec<Raised>)>,
    last_label: String,
}

impl Pacer {
    pub fn new() -> Self {
        Self {
            limit: memory::limit(),
            pending_effort: Effort::default(),
            pending_bytes: 0,
            pending_checks: Vec::new(),
            adopted: Vec::new(),
            in_flight: None,
            last_label: String::new(),
        }
    }

    /// Makes room for a step that was just built and will allocate `bytes`. `live` gives the arrays
    /// from before the step that are still needed, and `must_follow` has them scheduled first.
    /// Returns whether they were handed over.
    pub fn admit<'a>(
        &mut self,
        label: &str,
        bytes: u64,
        effort: Effort,
        must_follow: bool,
        live: impl FnOnce() -> Vec<&'a Array>,
    ) -> Result<bool> {
        let wanted = self.pending_bytes.saturating_add(bytes);
        let is_full = bytes > 0 && (wanted > WINDOW || !self.is_brief(effort));
        let is_cut = self.make_room(bytes, must_follow || is_full, live)?;
        self.last_label.replace_range(.., label);
        self.reserve(step_cost(bytes));
        self.pending_effort = self.pending_effort + effort;
        self.take_turns()?;
        Ok(is_cut)
    }

    /// Hands `live` over if `must_cut`, or if `bytes` more would pass the memory limit, and then waits too.
    /// Returns whether it was handed over.
    pub fn make_room<'a>(
        &mut self,
        bytes: u64,
        must_cut: bool,
        live: impl FnOnce() -> Vec<&'a Array>,
    ) -> Result<bool> {
        let over_limit = !self.has_room(bytes)?;
        let cut = self.pending_bytes > 0 && (must_cut || over_limit);
        if over_limit {
            self.wait()?;
        }
        if cut {
            self.cut(live())?;
        }
        if over_limit {
            self.wait()?;
            // A GPU gives back an evaluation's buffers only some time after its results are ready.
            mlx::synchronize().with_context(|| self.last_node())?;
        }
        Ok(cut)
    }

    /// Counts bytes that the next evaluation will allocate.
    pub fn reserve(&mut self, bytes: u64) {
        self.pending_bytes = self.pending_bytes.saturating_add(bytes);
    }

    /// The device does not say which operation failed, so this is all that an error can name.
    fn last_node(&self) -> String {
        format!("{} or one before it", self.last_label)
    }

    /// Lets other sessions run if this one has had its turn.
    pub fn take_turns(&mut self) -> Result<()> {
        if scheduler::turn_is_over() {
            self.wait()?;
            scheduler::step_aside()?;
        }
        Ok(())
    }

    /// Whether the next evaluation, with this added, would keep no small session waiting.
    fn is_brief(&self, effort: Effort) -> bool {
        scheduler::quota().is_none_or(|quota| self.pending_effort + effort <= quota)
    }

    /// Whether `bytes` more keep to the memory limit.
    pub fn has_room(&self, bytes: u64) -> Result<bool> {
        let Some(limit) = self.limit else { return Ok(true) };
        if bytes == 0 {
            return Ok(true);
        }
        let wanted = self.pending_bytes.saturating_add(bytes);
        // Half again leaves room for the copies that MLX's kernels make unseen.
        Ok(wanted.saturating_add(wanted / 2 + memory::active_bytes()? as u64) <= limit)
    }

    /// Has the check evaluated with the steps admitted so far.
    pub fn watch(&mut self, check: Check, label: &str) {
        self.pending_checks.push((check, label.to_owned()));
    }

    /// Has the next cut evaluate a scan output's slice. Left lazy, the slices would hold on to every
    /// iteration's state.
    pub fn adopt(&mut self, slice: Array) {
        self.adopted.push(slice);
    }

    /// Starts evaluating `live`, then waits for the evaluation before.
    pub fn cut(&mut self, live: Vec<&Array>) -> Result<()> {
        let checks = mem::take(&mut self.pending_checks);
        let adopted = mem::take(&mut self.adopted);
        let live = live.into_iter().chain(&adopted).collect();
        let ticket = memory::sparingly(self.pending_bytes, || mlx::eval_async(&with_checks(live, &checks)))
            .with_context(|| self.last_node())?;
        self.wait()?;
        self.in_flight = Some((ticket, checks));
        self.pending_bytes = 0;
        self.pending_effort = Effort::default();
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let Some((ticket, checks)) = self.in_flight.take() else { return Ok(()) };
        ticket.wait().with_context(|| self.last_node())?;
        verdict(&checks)
    }

    /// Evaluates `results` and everything outstanding.
    pub fn finish(&mut self, results: Vec<&Array>) -> Result<()> {
        let checks = mem::take(&mut self.pending_checks);
        memory::sparingly(self.pending_bytes, || mlx::eval(&with_checks(results, &checks)))
            .with_context(|| self.last_node())?;
        self.wait()?;
        verdict(&checks)
    }
}

fn with_checks<'a>(arrays: Vec<&'a Array>, checks: &'a [Raised]) -> Vec<&'a Array> {
    arrays
        .into_iter()
        .flat_map(Array::worth_evaluating)
        .chain(checks.iter().map(|(check, _)| &check.failed))
        .collect_vec()
}

fn verdict(checks: &[Raised]) -> Result<()> {
    checks.iter().try_for_each(|(check, label)| check.verdict().with_context(|| label.clone()))
}
