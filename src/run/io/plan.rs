//! What can be decided at load about a partition's inputs and outputs.

use std::collections::HashMap;

use crate::ir::Graph;
use crate::mlx::CacheUsage;
use crate::planner::{Dataflow, Plan, ValueId};

pub struct IoPlan {
    pub inputs: Vec<InputPlan>,
    /// For each input that may be updated in place to give an output, the indices of the two.
    pub updates: HashMap<ValueId, (usize, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum InputKind {
    Tensor,
    /// A sequence or an optional.
    Container,
    /// A weight that the host passes in, and that was loaded with the program.
    Weight,
}

pub struct InputPlan {
    pub kind: InputKind,
    /// A step may replace some of its elements in place, as for a key-value cache.
    pub is_updated: bool,
    /// It is held until the device is done, because MLX overwrites a buffer that nobody holds.
    pub is_pinned: bool,
    pub usage: CacheUsage,
}

impl IoPlan {
    pub fn new(graph: &Graph, flow: &Dataflow, plan: &Plan) -> Self {
        let mut is_updated = vec![false; flow.value_count];
        let mut updates = HashMap::new();
        for update in plan.steps.iter().flat_map(|step| &step.in_place) {
            is_updated[update.operand] = true;
            let input = flow.inputs.iter().position(|&value| value == update.operand);
            let output = flow.outputs.iter().position(|&value| value == update.result);
            updates.extend(input.zip(output).map(|indices| (update.operand, indices)));
        }
        let input = |&value: &ValueId| InputPlan {
            kind: if graph.values[value].constant.is_some() {
                InputKind::Weight
            } else if graph.values[value].contains.is_some() {
                InputKind::Container
            } else {
                InputKind::Tensor
            },
            is_updated: is_updated[value],
            is_pinned: plan.pinned.contains(&value),
            usage: CacheUsage::default(),
        };
        Self { inputs: flow.inputs.iter().map(input).collect(), updates }
    }
}
