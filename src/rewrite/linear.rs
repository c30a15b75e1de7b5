//! `x @ weights + bias`, which MLX computes in one kernel.

use super::Matcher;
use crate::ir::Node;

pub fn matmul_with_bias(graph: &Matcher, last: &Node) -> Option<Node> {
    last.either_way("Add", |product, bias| {
        let [x, weights] = graph.constant(bias).and(graph.inner(product))?.operands("MatMul")?;
        Some(Node::rewritten("Linear", &[x, weights, bias].map(Some), []))
    })
}
