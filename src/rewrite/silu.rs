//! `x * sigmoid(x)`, and that times a value: the gate in most decoders' feed-forward layers.

use super::Matcher;
use crate::ir::Node;

pub fn swish(graph: &Matcher, last: &Node) -> Option<Node> {
    let x =
        last.either_way("Mul", |x, gate| (graph.inner(gate)?.operands("Sigmoid")? == [x]).then_some(x))?;
    Some(Node { op_type: "Swish".into(), version: 24, inputs: vec![Some(x)], ..Node::default() })
}

pub fn gated(graph: &Matcher, last: &Node) -> Option<Node> {
    last.either_way("Mul", |activated, value| {
        let [gate] = graph.inner(activated).filter(|node| node.attributes.is_empty())?.operands("Swish")?;
        Some(Node::rewritten("GatedSilu", &[Some(gate), Some(value)], []))
    })
}
