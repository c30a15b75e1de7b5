//! Picks the places where evaluation may start while the rest of the graph is still being built.

use super::{Dataflow, Plan};

/// Each stretch of this many steps that launch kernels gets one cut: enough work to be worth a submission.
const STRETCH: usize = 48;

/// The device idles until the first cut, so that one comes sooner.
const FIRST_STRETCH: usize = 8;

pub fn assign(flow: &Dataflow, live_roots: &[usize], plan: &mut Plan) {
    let computes = |&index: &usize| {
        !plan.steps[index].on_host && flow.steps[index].writes.iter().any(|&value| plan.roots[value] == value)
    };
    let device_steps: Vec<usize> = (0..plan.steps.len()).filter(computes).collect();
    let mut start = 0;
    while start + STRETCH < device_steps.len() {
        let stretch = if start == 0 { FIRST_STRETCH } else { STRETCH };
        let candidates = (start + stretch / 2..start + stretch).rev();
        let Some(best) = candidates.min_by_key(|&at| live_roots[device_steps[at]]) else { break };
        plan.steps[device_steps[best]].cut = true;
        start = best + 1;
    }
}
