//! How much memory a plan takes for given sizes.

use super::{Dataflow, Plan, ValueId};

/// Sizes in bytes for one set of input shapes.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    /// The bytes of each value, or `None` where it depends on data that only a run has.
    pub values: Vec<Option<u64>>,
    /// For each step, what it needs beside its results.
    pub scratch: Vec<u64>,
}

/// Bytes of computed values. Inputs and weights are not among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub peak_bytes: u64,
    /// What it would take if nothing were ever released.
    pub unreused_bytes: u64,
    /// What the views would take if they were copies.
    pub view_bytes: u64,
    /// Values of unknown size. If there are any, the figures are lower bounds.
    pub unknown_values: usize,
}

/// A root's bytes, from the step that makes them to the last that needs them. Detaching a root's
/// views ends one buffer and starts another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub root: ValueId,
    pub bytes: u64,
    pub first: usize,
    pub last: usize,
}

/// A plan's memory, step by step.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub footprint: Footprint,
    pub buffers: Vec<Buffer>,
    /// The most that is in use during each step, scratch included.
    pub step_bytes: Vec<u64>,
}

/// The buffers so far, and which of them are live.
struct Ledger {
    buffers: Vec<Buffer>,
    /// For each root, its place in `buffers`.
    held: Vec<Option<usize>>,
    live_bytes: u64,
    last_step: usize,
}

impl Ledger {
    fn allocate(&mut self, root: ValueId, bytes: u64, step: usize) {
        self.held[root] = Some(self.buffers.len());
        self.buffers.push(Buffer { root, bytes, first: step, last: self.last_step });
        self.live_bytes += bytes;
    }

    fn free(&mut self, root: ValueId, step: usize) {
        if let Some(index) = self.held[root].take() {
            self.buffers[index].last = step;
            self.live_bytes -= self.buffers[index].bytes;
        }
    }

    fn bytes_of(&self, root: ValueId) -> u64 {
        self.held[root].map_or(0, |index| self.buffers[index].bytes)
    }
}

/// Whether to copy views of `view_bytes` in all so that their root can go.
pub fn worth_detaching(root_bytes: u64, view_bytes: u64) -> bool {
    root_bytes >= 1 << 20 && view_bytes <= root_bytes / 4
}

impl Plan {
    pub fn footprint(&self, flow: &Dataflow, sizes: &Sizes) -> Footprint {
        self.timeline(flow, sizes).footprint
    }

    pub fn timeline(&self, flow: &Dataflow, sizes: &Sizes) -> Timeline {
        let mut footprint = Footprint::default();
        let mut step_bytes = Vec::new();
        let held = vec![None; flow.value_count];
        let last_step = flow.steps.len().saturating_sub(1);
        let mut ledger = Ledger { buffers: Vec::new(), held, live_bytes: 0, last_step };
        for (index, ((step, plan), &scratch)) in
            flow.steps.iter().zip(&self.steps).zip(&sizes.scratch).enumerate()
        {
            for &value in &step.writes {
                match sizes.values[value] {
                    None => footprint.unknown_values += 1,
                    Some(bytes) if self.roots[value] != value => footprint.view_bytes += bytes,
                    Some(bytes) => {
                        ledger.allocate(value, bytes, index);
                        footprint.unreused_bytes += bytes;
                    }
                }
            }
            // The result takes the operand's place, so the two are never live together.
            plan.in_place
                .iter()
                .for_each(|update| ledger.free(self.roots[update.operand], index.saturating_sub(1)));
            footprint.unreused_bytes += scratch;
            let mut most = ledger.live_bytes + scratch;
            plan.free.iter().for_each(|&root| ledger.free(root, index));

            for detach in &plan.detach {
                let copies: Option<u64> = detach.views.iter().map(|&view| sizes.values[view]).sum();
                if let Some(copies) =
                    copies.filter(|&copies| worth_detaching(ledger.bytes_of(detach.root), copies))
                {
                    footprint.unreused_bytes += copies;
                    most = most.max(ledger.live_bytes + copies);
                    ledger.free(detach.root, index);
                    ledger.allocate(detach.root, copies, index);
                }
            }
            footprint.peak_bytes = footprint.peak_bytes.max(most);
            step_bytes.push(most);
        }
        Timeline { footprint, buffers: ledger.buffers, step_bytes }
    }
}
