//! Lets one operator work in pieces, each evaluated before the next is built.
//!
//! The pacer sees only whole steps. Without this, an operator's scratch could pass any memory limit, and
//! one long kernel would keep a small session waiting.

use anyhow::Result;
use itertools::Itertools;

use super::eval::{self, Ticket};
use super::work::Effort;
use super::{memory, scheduler, state};
use crate::ir::shape::Span;
use crate::mlx::Array;
use crate::mlx::backend::quirks;

/// A piece's scratch without a memory limit, and under the tightest one.
const MOST_BYTES: u64 = 64 << 20;
const LEAST_BYTES: u64 = 1 << 20;

/// The scratch for which a processor's last cache has room, beside the operands.
const CACHED_BYTES: u64 = 4 << 20;

/// Two pieces are in flight at once, and their kernels make some copies unseen.
const SHARE_OF_ROOM: u64 = 6;

/// The graph itself takes memory, and MLX goes through a long one slowly.
const MOST_CALLS: u64 = 2048;

/// What one index of an axis costs.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// The memory that is needed beside the result.
    pub scratch_bytes: u64,
    /// Multiplications and additions.
    pub operations: u64,
    /// Fewer indices than this would waste most of a piece's time, so only memory calls for that.
    pub fewest: i64,
}

impl Cost {
    pub fn scratch(bytes: usize) -> Self {
        Self { scratch_bytes: bytes as u64, ..Self::default() }
    }

    pub fn times(self, count: i64) -> Self {
        Self {
            scratch_bytes: self.scratch_bytes.saturating_mul(count as u64),
            operations: self.operations.saturating_mul(count as u64),
            fewest: (self.fewest + count - 1) / count.max(1),
        }
    }

    /// How many of `len` indices make one piece.
    pub fn piece_len(self, len: i64) -> i64 {
        let quota = scheduler::quota();
        let is_small = self.times(len).scratch_bytes <= LEAST_BYTES && quota.is_none();
        if is_small || state::with(|state| state.is_compiling) {
            return len.max(1);
        }
        let mut most = scratch_budget() / self.scratch_bytes.max(1);
        if let Some(quota) = quota {
            let effort = Effort::of_operations(self.operations) + Effort::of_bytes(self.scratch_bytes);
            most = most.min(effort.repeats_in(quota).max(self.fewest as u64));
        }
        // Pieces of one length reuse each other's buffers.
        let count = (len as u64).div_ceil(most.max(1)).max(1);
        (len as u64).div_ceil(count).max(1) as i64
    }
}

fn scratch_budget() -> u64 {
    match memory::room() {
        Some(room) => (room / SHARE_OF_ROOM).clamp(LEAST_BYTES, MOST_BYTES),
        None => MOST_BYTES,
    }
}

/// The step's work at the last evaluation.
#[derive(Clone, Copy)]
struct Mark {
    bytes: u64,
    calls: u64,
    effort: Effort,
    checks: usize,
}

impl Mark {
    fn now() -> Self {
        state::with(|state| Self {
            bytes: state.work.allocations.total_bytes,
            calls: state.work.calls,
            effort: state.work.effort,
            checks: state.work.checks.len(),
        })
    }
}

/// Paces a loop within one operator.
pub struct Pieces {
    mark: Mark,
    in_flight: Option<Ticket>,
}

impl Pieces {
    pub fn begin() -> Self {
        Self { mark: Mark::now(), in_flight: None }
    }

    /// Whether enough has been built to call [`Self::settle`].
    pub fn is_due(&self) -> bool {
        let now = Mark::now();
        let bytes = now.bytes - self.mark.bytes;
        let is_full =
            bytes > LEAST_BYTES && bytes > scratch_budget() || now.calls - self.mark.calls > MOST_CALLS;
        let is_long = scheduler::quota().is_some_and(|quota| now.effort - self.mark.effort > quota);
        (is_full || is_long) && !state::with(|state| state.is_compiling)
    }

    /// Starts evaluating what later pieces need, waits for the piece before, and lets other sessions run.
    /// `results` stay until the operator ends, and the next piece replaces `states`.
    pub fn settle(&mut self, results: &[&Array], states: &[&Array]) -> Result<()> {
        let kept: u64 = results.iter().map(|result| result.nbytes() as u64).sum();
        let is_only_measuring = state::with(|state| {
            let work = &mut state.work;
            let piece = work.allocations.total_bytes - self.mark.bytes;
            work.allocations.piece_bytes = work.allocations.piece_bytes.max(piece);
            work.allocations.total_bytes = self.mark.bytes + kept;
            work.effort = self.mark.effort;
            state.forbids_evaluation
        });
        // Until it is evaluated, a guard's flag holds on to the piece that it checks.
        let flags = state::with(|state| {
            state.work.checks[self.mark.checks..].iter().map(|check| check.failed.clone()).collect_vec()
        });
        self.mark = Mark::now();
        if is_only_measuring {
            return Ok(());
        }
        let ticket = eval::eval_async(&[results, states, &flags.iter().collect_vec()].concat())?;
        if let Some(earlier) = self.in_flight.replace(ticket) {
            earlier.wait()?;
        }
        if scheduler::turn_is_over() {
            scheduler::step_aside()?;
        }
        Ok(())
    }

    /// Spans that cover `len` indices.
    pub fn spans(len: i64, cost: Cost) -> impl Iterator<Item = Span> {
        spans_of(len, cost.piece_len(len))
    }
}

fn spans_of(len: i64, each: i64) -> impl Iterator<Item = Span> {
    (0..len).step_by(each as usize).map(move |start| Span::new(start, each.min(len - start)))
}

impl Array {
    /// Joins along `axis` what `compute` gives for spans of `len` indices: one span, if that is cheap enough.
    pub fn in_pieces(
        len: i64,
        cost: Cost,
        axis: i64,
        compute: impl Fn(Span) -> Result<Self>,
    ) -> Result<Self> {
        Self::in_pieces_of(len, cost.piece_len(len), axis, compute)
    }

    /// Like [`Self::in_pieces`] along the first axis, for a chain of kernels that makes `scratch_bytes` for
    /// each sample. On Linux's CPU it pays to keep those in the cache.
    pub fn by_samples(
        len: i64,
        scratch_bytes: usize,
        compute: impl Fn(Span) -> Result<Self>,
    ) -> Result<Self> {
        let mut each = Cost::scratch(scratch_bytes).piece_len(len);
        if quirks::SCALAR_KERNELS.is_present() && !state::with(|state| state.is_compiling) {
            each = each.min(CACHED_BYTES.div_ceil(scratch_bytes.max(1) as u64) as i64);
        }
        Self::in_pieces_of(len, each, 0, compute)
    }

    /// [`Self::by_samples`] for a function of this array alone, whose scratch is `copies` times its size.
    pub fn map_samples(&self, copies: usize, compute: impl Fn(&Self) -> Result<Self>) -> Result<Self> {
        let samples = self.dim(0)?;
        let scratch_bytes = copies * self.nbytes() / samples.max(1) as usize;
        Self::by_samples(samples, scratch_bytes, |span| compute(&self.slice_axis(0, span)?))
    }

    fn in_pieces_of(len: i64, each: i64, axis: i64, compute: impl Fn(Span) -> Result<Self>) -> Result<Self> {
        if each >= len {
            return compute(Span::new(0, len));
        }
        let mut pieces = Pieces::begin();
        let mut results = Vec::new();
        for span in spans_of(len, each) {
            let result = compute(span)?;
            pieces.settle(&[result.untransposed().0], &[])?;
            results.push(result);
        }
        Self::concat(&results.iter().collect_vec(), axis)
    }
}
