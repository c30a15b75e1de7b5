//! Which of the supported nodes are worth taking, and whether the `exclude` option named any.

mod exclusions;
mod work;

pub use exclusions::Exclusions;

use self::work::{ELEMENT, Estimate};
use crate::ir::{DType, Graph};

// Costs are in multiply-adds on the CPU provider. They are estimates: 50 billion of those in a second,
// 300 microseconds to hand a run to the device and wait for it, and 10 for each launch.
const HAND_OVER: f64 = 15e6;
const LAUNCH: f64 = 0.5e6;

pub const NOT_WORTHWHILE: &str = "too little work to repay handing it to MLX; claim=all takes it anyway";

/// Splits `groups` into those whose work repays the hand-over, and the rest.
pub fn worthwhile(graph: &Graph, groups: Vec<Vec<usize>>) -> (Vec<Vec<usize>>, Vec<Vec<usize>>) {
    let estimate = Estimate::of(graph);
    groups.into_iter().partition(|group| uses_bfloat16(graph, group) || repays(graph, &estimate, group))
}

/// The CPU provider has few kernels for that type, so without us the model might not load.
fn uses_bfloat16(graph: &Graph, group: &[usize]) -> bool {
    let mut values = group.iter().flat_map(|&node| graph.nodes[node].reads());
    values.any(|value| graph.values[value].dtype == Some(DType::BF16))
}

fn repays(graph: &Graph, estimate: &Estimate, group: &[usize]) -> bool {
    let saved: f64 = group.iter().map(|&node| estimate.costs[node].work).sum();
    let launches: f64 = group.iter().map(|&node| estimate.costs[node].launches).sum();
    let moved: f64 = boundary(graph, group).map(|value| estimate.elements[value]).sum();
    saved > HAND_OVER + launches * LAUNCH + moved * ELEMENT
}

/// The values that enter or leave the group in each run.
fn boundary(graph: &Graph, group: &[usize]) -> impl Iterator<Item = usize> {
    let mut outside_uses = graph.use_counts();
    let mut is_read = vec![false; graph.values.len()];
    let mut is_made = vec![false; graph.values.len()];
    for node in group.iter().map(|&node| &graph.nodes[node]) {
        for value in node.reads() {
            outside_uses[value] -= 1;
            is_read[value] = true;
        }
        for value in node.writes() {
            is_made[value] = true;
        }
    }
    (0..graph.values.len()).filter(move |&value| {
        if is_made[value] {
            outside_uses[value] > 0
        } else {
            is_read[value] && graph.values[value].constant.is_none()
        }
    })
}
