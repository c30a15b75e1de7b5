//! `(x @ weights + addend) * scale`, which MLX computes in one kernel.

use super::Matcher;
use crate::ir::{Attribute, Node};

/// The addend is a constant bias, or whatever is added to a layer without one, such as a residual.
pub fn matmul_with_addend(graph: &Matcher, last: &Node) -> Option<Node> {
    last.either_way("Add", |product, addend| {
        let [x, weights] = graph.inner(product)?.operands("MatMul")?;
        graph.constant(addend).or(graph.constant(weights))?;
        Some(Node::rewritten("Linear", &[x, weights, addend].map(Some), []))
    })
}

pub fn scale(graph: &Matcher, last: &Node) -> Option<Node> {
    let (linear, scale) = graph.scaled(last)?;
    let is_exact = f64::from(scale as f32) == scale && scale.is_normal();
    let mut node = graph.inner(linear).filter(|node| is_exact && node.is_rewritten("Linear"))?.clone();
    node.attributes.push(("scale".into(), Attribute::Float(scale as f32)));
    Some(node)
}
