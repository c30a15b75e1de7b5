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
    let mut node = graph.inner(linear).filter(|node| is_exact(scale) && node.is_rewritten("Linear"))?.clone();
    node.attributes.push(("scale".into(), Attribute::Float(scale as f32)));
    Some(node)
}

/// A scale after a layer without a bias.
pub fn scaled_matmul(graph: &Matcher, last: &Node) -> Option<Node> {
    let (product, scale) = graph.scaled(last)?;
    let [x, weights] = graph.inner(product)?.operands("MatMul")?;
    if graph.constant(weights).is_none() || !is_exact(scale) {
        return None;
    }
    let node = Node::rewritten(
        "FusedMatMul",
        &[Some(x), Some(weights)],
        [("alpha", Attribute::Float(scale as f32))],
    );
    Some(Node { domain: "com.microsoft".into(), ..node })
}

fn is_exact(scale: f64) -> bool {
    f64::from(scale as f32) == scale && scale.is_normal()
}
