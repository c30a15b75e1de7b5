//! Makes a plan, one kind of decision at a time.

use super::{Dataflow, Plan, StepPlan, cuts, lifetime, placement};

impl Plan {
    pub fn new(flow: &Dataflow) -> Self {
        let mut plan = Self {
            steps: vec![StepPlan::default(); flow.steps.len()],
            roots: flow.views.fold(flow.value_count),
            pinned: flow.inputs.clone(),
            host_inputs: Vec::new(),
            read_backs: Vec::new(),
        };
        placement::assign(flow, &mut plan);
        let live_roots = lifetime::assign(flow, &mut plan);
        cuts::assign(flow, &live_roots, &mut plan);
        plan
    }
}
