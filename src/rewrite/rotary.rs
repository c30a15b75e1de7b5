//! `x * cos + concat(-upper, lower) * sin`, where `upper` and `lower` are parts of `x`.

use super::Matcher;
use crate::ir::{Node, ValueId};

/// What the value is a part of.
fn whole(graph: &Matcher, part: ValueId) -> Option<ValueId> {
    graph.producer(part).filter(|node| node.is_standard("Slice") || node.is_standard("Split"))?.inputs[0]
}

pub fn rotate_half(graph: &Matcher, last: &Node) -> Option<Node> {
    last.either_way("Add", |straight, turned| {
        graph.inner(turned)?.either_way("Mul", |rotated, sines| {
            let join = graph.inner(rotated)?;
            let [negated, lower] = join.operands("Concat")?;
            let [upper] = graph.inner(negated)?.operands("Neg")?;
            let x = whole(graph, upper).filter(|&x| whole(graph, lower) == Some(x))?;
            let cosines = graph.inner(straight)?.either_way("Mul", |a, b| (a == x).then_some(b))?;
            let inputs = [x, upper, lower, cosines, sines].map(Some);
            Some(Node::rewritten("RotateHalf", &inputs, [("axis", join.attribute("axis")?.clone())]))
        })
    })
}
