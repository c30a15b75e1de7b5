//! What can be decided at load about a partition's inputs and outputs.

use crate::mlx::CacheUsage;
use crate::planner::{Dataflow, Plan, ValueId};

pub struct IoPlan {
    pub inputs: Vec<InputPlan>,
}

pub struct InputPlan {
    pub value: ValueId,
    /// A step may replace some of its elements in place, as for a key-value cache.
    pub is_updated: bool,
    /// It is held until the device is done, because MLX overwrites a buffer that nobody holds.
    pub is_pinned: bool,
    pub usage: CacheUsage,
}

impl IoPlan {
    pub fn new(flow: &Dataflow, plan: &Plan) -> Self {
        let mut is_updated = vec![false; flow.value_count];
        for update in plan.steps.iter().flat_map(|step| &step.in_place) {
            is_updated[update.operand] = true;
        }
        let input = |&value: &ValueId| InputPlan {
            value,
            is_updated: is_updated[value],
            is_pinned: plan.pinned.contains(&value),
            usage: CacheUsage::default(),
        };
        Self { inputs: flow.inputs.iter().map(input).collect() }
    }
}
