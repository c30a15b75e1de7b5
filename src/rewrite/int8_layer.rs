//! A convolution or product whose operands are both dequantized, which the CPU computes on their integers.

use super::Matcher;
use crate::ir::{Attribute, DType, Node, ValueId};

/// The codes, the scale and any zero point that a float32 value is dequantized from, without blocks.
fn dequantized<'a>(graph: &Matcher<'a>, value: ValueId) -> Option<(&'a Node, [Option<ValueId>; 3])> {
    let node = graph.producer(value).filter(|node| node.is_standard("DequantizeLinear"))?;
    let has_blocks = !matches!(node.attribute("block_size"), None | Some(Attribute::Int(0)));
    if has_blocks || graph.dtype(value)? != DType::F32 {
        return None;
    }
    Some((node, [0, 1, 2].map(|index| node.inputs.get(index).copied().flatten())))
}

/// `weights` are their codes, scale and zero point.
fn layer(
    graph: &Matcher,
    last: &Node,
    op_type: &str,
    weights: [Option<ValueId>; 3],
    bias: usize,
) -> Option<Node> {
    let (_, [codes, scale, zero]) = dequantized(graph, last.inputs[0]?)?;
    graph.lone(scale?)?;
    if let Some(zero) = zero {
        graph.lone(zero)?;
    }
    let bias = last.inputs.get(bias).copied().flatten();
    let inputs = [codes, weights[0], scale, zero, weights[1], weights[2], bias];
    Some(Node { attributes: last.attributes.clone(), ..Node::rewritten(op_type, &inputs, []) })
}

pub fn convolution(graph: &Matcher, last: &Node) -> Option<Node> {
    if !last.is_standard("Conv") {
        return None;
    }
    let (source, weights) = dequantized(graph, last.inputs[1]?)?;
    let rank = graph.constant(weights[0]?)?.shape.len() as i64;
    let is_by_output =
        matches!(source.attribute("axis"), Some(&Attribute::Int(axis)) if axis == 0 || axis == -rank);
    if !is_by_output && graph.constant(weights[1]?)?.size() != 1 {
        return None;
    }
    layer(graph, last, "Int8Conv", weights, 2)
}

pub fn product(graph: &Matcher, last: &Node) -> Option<Node> {
    if !last.is_rewritten("Int8Linear") {
        return None;
    }
    layer(graph, last, "Int8Gemm", [1, 2, 3].map(|index| last.inputs[index]), 4)
}
