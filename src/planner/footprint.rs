//! How much memory a plan takes for given sizes.

use super::{Dataflow, Plan};

/// Sizes in bytes for one set of input shapes.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    /// For each value. `None` where it depends on data that only a run has.
    pub values: Vec<Option<u64>>,
    /// For each step, what it needs beside its results. A view that has to copy counts here.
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

/// Whether to copy views of `view_bytes` in all so that their root can go.
pub fn worth_detaching(root_bytes: u64, view_bytes: u64) -> bool {
    root_bytes >= 1 << 20 && view_bytes <= root_bytes / 4
}

impl Plan {
    pub fn footprint(&self, flow: &Dataflow, sizes: &Sizes) -> Footprint {
        let mut footprint = Footprint::default();
        let (mut held, mut live) = (vec![0; flow.value_count], 0);
        for ((step, plan), &scratch) in flow.steps.iter().zip(&self.steps).zip(&sizes.scratch) {
            for &value in &step.writes {
                match sizes.values[value] {
                    None => footprint.unknown_values += 1,
                    Some(bytes) if self.roots[value] != value => {
                        footprint.view_bytes += bytes.saturating_sub(scratch)
                    }
                    Some(bytes) => {
                        held[value] = bytes;
                        live += bytes;
                        footprint.unreused_bytes += bytes;
                    }
                }
            }
            for update in &plan.in_place {
                live -= std::mem::take(&mut held[self.roots[update.operand]]);
            }
            footprint.unreused_bytes += scratch;
            footprint.peak_bytes = footprint.peak_bytes.max(live + scratch);
            plan.free.iter().for_each(|&root| live -= std::mem::take(&mut held[root]));

            for detach in &plan.detach {
                let copies: Option<u64> = detach.views.iter().map(|&view| sizes.values[view]).sum();
                if let Some(copies) = copies.filter(|&copies| worth_detaching(held[detach.root], copies)) {
                    footprint.unreused_bytes += copies;
                    footprint.peak_bytes = footprint.peak_bytes.max(live + copies);
                    live = live + copies - std::mem::replace(&mut held[detach.root], copies);
                }
            }
        }
        footprint
    }
}
