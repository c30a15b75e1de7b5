//! Group normalization as PyTorch exports it: an instance normalization between two reshapes.

use super::Matcher;
use crate::ir::{Attribute, Node};

pub fn reshaped_instance_norm(graph: &Matcher, last: &Node) -> Option<Node> {
    let copies_zeros = |node: &Node| matches!(node.attribute("allowzero"), None | Some(Attribute::Int(0)));
    let [normalized, target] = last.operands("Reshape")?;
    let norm = graph.inner(normalized)?;
    let [grouped, gain, bias] = norm.operands("InstanceNormalization")?;
    let grouping = graph.inner(grouped)?;
    let [x, dims] = grouping.operands("Reshape")?;
    let [0, groups @ (1..), -1] = *graph.constant(dims)?.load().ok()?.ints() else { return None };
    if !copies_zeros(last) || !copies_zeros(grouping) {
        return None;
    }
    let mut node = Node::rewritten(
        "GroupedNorm",
        &[x, gain, bias, target].map(Some),
        [("groups", Attribute::Int(groups))],
    );
    node.attributes.extend(norm.attributes.iter().cloned());
    Some(node)
}
