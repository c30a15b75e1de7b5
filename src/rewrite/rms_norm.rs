//! `x / sqrt(mean(x^2) + epsilon)`, also as a product with the reciprocal.

use super::Matcher;
use super::layer_norm::{normalize, root_mean_square};
use crate::ir::{Node, ValueId};

fn reciprocal_of(graph: &Matcher, value: ValueId) -> Option<ValueId> {
    let node = graph.inner(value)?;
    let divided = node.operands("Div").filter(|&[one, _]| graph.scalar(one) == Some(1.0));
    divided.map(|[_, x]| x).or_else(|| node.operands("Reciprocal").map(|[x]| x))
}

pub fn normalization(graph: &Matcher, last: &Node) -> Option<Node> {
    let divided_by = |x, root| {
        let (squared, axes, epsilon) = root_mean_square(graph, root)?;
        graph.are_alike(squared, x).then(|| normalize(x, axes, epsilon, false))
    };
    let as_product = || last.either_way("Mul", |x, inverse| divided_by(x, reciprocal_of(graph, inverse)?));
    last.operands("Div").and_then(|[x, root]| divided_by(x, root)).or_else(as_product)
}
