//! `(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon) * gain + bias`.

use super::Matcher;
use crate::ir::{Attribute, DType, Node, ValueId};

/// The operand and the axes of a mean that keeps its dimensions.
fn mean(graph: &Matcher, node: &Node) -> Option<(ValueId, Vec<i64>)> {
    if !node.is_standard("ReduceMean") || matches!(node.attribute("keepdims"), Some(Attribute::Int(0))) {
        return None;
    }
    let axes = graph.axes(node)?;
    (!axes.is_empty()).then_some((node.inputs[0]?, axes))
}

/// `x` and the axes of `x - mean(x)`.
fn centering(graph: &Matcher, centered: ValueId) -> Option<(ValueId, Vec<i64>)> {
    let [x, average] = graph.producer(centered)?.operands("Sub")?;
    mean(graph, graph.producer(average)?).filter(|(of, _)| *of == x)
}

/// `x`, the axes and epsilon of `sqrt(mean(x^2) + epsilon)`.
pub fn root_mean_square(graph: &Matcher, root: ValueId) -> Option<(ValueId, Vec<i64>, f64)> {
    let [shifted] = graph.inner(root)?.operands("Sqrt")?;
    let (variance, epsilon) = graph
        .inner(shifted)?
        .either_way("Add", |variance, epsilon| Some((variance, graph.scalar(epsilon)?)))?;
    let (squares, axes) = mean(graph, graph.inner(variance)?)?;
    let square = graph.inner(squares)?;
    let by_power = square.operands("Pow").filter(|&[_, exponent]| graph.scalar(exponent) == Some(2.0));
    let [squared, _] = by_power.or(square.operands("Mul").filter(|[a, b]| a == b))?;
    Some((squared, axes, epsilon))
}

pub fn normalize(x: ValueId, axes: Vec<i64>, epsilon: f64, centered: bool) -> Node {
    let attributes = [
        ("axes", Attribute::Ints(axes)),
        ("epsilon", Attribute::Float(epsilon as f32)),
        ("centered", Attribute::Int(centered.into())),
    ];
    Node::rewritten("Normalize", &[Some(x), None, None], attributes)
}

pub fn normalization(graph: &Matcher, last: &Node) -> Option<Node> {
    let [centered, deviation] = last.operands("Div")?;
    let (squared, variance_axes, epsilon) = root_mean_square(graph, deviation)?;
    let (x, axes) = centering(graph, centered)?;
    if axes != variance_axes || centering(graph, squared)? != (x, variance_axes) {
        return None;
    }
    Some(normalize(x, axes, epsilon, true))
}

/// A normalization keeps its statistics in float32, so it needs no casts from half precision and back.
pub fn casts(graph: &Matcher, last: &Node) -> Option<Node> {
    let [normalized] = last.operands("Cast")?;
    let mut node = graph.inner(normalized).filter(|node| node.is_rewritten("Normalize"))?.clone();
    let [x] = graph.producer(node.inputs[0]?)?.operands("Cast")?;
    let is_round_trip = graph.dtype(x)?.is_half()
        && graph.dtype(normalized)? == DType::F32
        && graph.dtype(last.outputs[0]?) == graph.dtype(x);
    if !is_round_trip {
        return None;
    }
    node.inputs[0] = Some(x);
    Some(node)
}

/// Makes a constant operand of `last` the normalization's input at `index`.
fn absorb(graph: &Matcher, last: &Node, op_type: &str, index: usize) -> Option<Node> {
    last.either_way(op_type, |normalized, operand| {
        let is_open =
            |node: &&Node| node.is_rewritten("Normalize") && node.inputs[index..].iter().all(Option::is_none);
        let mut node = graph.constant(operand).and(graph.inner(normalized)).filter(is_open)?.clone();
        node.inputs[index] = Some(operand);
        Some(node)
    })
}

pub fn gain(graph: &Matcher, last: &Node) -> Option<Node> {
    absorb(graph, last, "Mul", 1)
}

pub fn bias(graph: &Matcher, last: &Node) -> Option<Node> {
    absorb(graph, last, "Add", 2)
}
