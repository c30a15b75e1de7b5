//! `x * cos + concat(-upper, lower) * sin`, where `upper` and `lower` are parts of `x`.

use super::Matcher;
use crate::ir::{Attribute, DType, Node, Size, SizeOperator, ValueId};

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

/// The input of a one-operand node of this type.
fn through(graph: &Matcher, value: ValueId, op_type: &str) -> Option<ValueId> {
    graph.producer(value)?.operands(op_type).map(|[x]| x)
}

/// The value before any conversions between floats, and products with one.
fn unconverted(graph: &Matcher, value: ValueId) -> ValueId {
    let is_float = |&x: &ValueId| graph.dtype(x).is_some_and(DType::is_float);
    let uncast = through(graph, value, "Cast").filter(is_float).filter(|_| is_float(&value));
    let unscaled =
        || graph.scaled(graph.producer(value)?).filter(|&(_, factor)| factor == 1.0).map(|(x, _)| x);
    match uncast.or_else(unscaled) {
        Some(x) => unconverted(graph, x),
        None => value,
    }
}

/// The input of an Unsqueeze that adds a second axis.
fn without_second_axis(graph: &Matcher, value: ValueId) -> Option<ValueId> {
    let node = graph.producer(value).filter(|node| node.is_standard("Unsqueeze"))?;
    if graph.axes(node)? == [1] { node.inputs[0] } else { None }
}

/// The input of a Transpose that swaps the last two of three axes.
fn unswapped(graph: &Matcher, value: ValueId) -> Option<ValueId> {
    let is_swap =
        matches!(graph.producer(value)?.attribute("perm")?, Attribute::Ints(order) if *order == [0, 2, 1]);
    through(graph, value, "Transpose").filter(|_| is_swap)
}

/// The value that is joined to itself along one of `axes`.
fn undoubled(graph: &Matcher, value: ValueId, axes: [i64; 2]) -> Option<ValueId> {
    let join = graph.producer(value)?;
    let [first, second] = join.operands("Concat")?;
    let is_along = matches!(join.attribute("axis")?, Attribute::Int(axis) if axes.contains(axis));
    (is_along && first == second).then_some(first)
}

/// The positions and the frequencies of `function(concat(angles, angles))`, where the angles are their product.
fn table(graph: &Matcher, value: ValueId, function: &str) -> Option<[ValueId; 2]> {
    let doubled = through(graph, unconverted(graph, without_second_axis(graph, value)?), function)?;
    // ONNX Runtime may have moved the transpose past the join.
    let product = match unswapped(graph, doubled) {
        Some(joined) => undoubled(graph, joined, [1, -2])?,
        None => unswapped(graph, undoubled(graph, doubled, [2, -1])?)?,
    };
    let [column, row] = graph.producer(product)?.operands("MatMul")?;
    let positions = without_second_axis(graph, through(graph, unconverted(graph, row), "Cast")?)?;
    let mut frequencies = unconverted(graph, column);
    if let Some([source, target]) = graph.producer(frequencies).and_then(|node| node.operands("Expand")) {
        // Expanding only gives each of the positions' sequences a copy.
        let copies = [Size::Dim { tensor: positions, axis: 0 }, Size::Known(1), Size::Known(1)];
        if graph.sizes(target)? != copies {
            return None;
        }
        frequencies = source;
    }
    matches!(*graph.constant(frequencies)?.shape, [1, (1..), 1]).then_some([positions, frequencies])
}

/// Whether the value is a vector that holds half of the last dimension of `x`, which has `pairs` pairs.
fn is_half_of(graph: &Matcher, value: ValueId, x: ValueId, pairs: i64) -> bool {
    let is_half = |size: &Size| match size {
        Size::Binary(SizeOperator::Div, operands) => {
            operands[1] == Size::Known(2) && graph.is_last_of_four_dims(&operands[0], x)
        }
        _ => false,
    };
    graph.lone(value) == Some(pairs as f64)
        || matches!(graph.sizes(value).as_deref(), Some([size]) if is_half(size))
}

/// A rotation whose tables are computed from positions, which MLX's fused call computes itself.
pub fn from_positions(graph: &Matcher, last: &Node) -> Option<Node> {
    if !last.is_rewritten("RotateHalf") || !matches!(last.attribute("axis")?, Attribute::Int(3 | -1)) {
        return None;
    }
    let [x, upper, lower, cosines, sines] = std::array::from_fn(|index| last.inputs[index]);
    let [positions, frequencies] = table(graph, cosines?, "Cos")?;
    let pairs = graph.constant(frequencies)?.size() as i64;
    let [upper_start, upper_end] = graph.bounds_on_fourth_axis(upper?)?;
    let [lower_start, lower_end] = graph.bounds_on_fourth_axis(lower?)?;
    let are_halves = graph.lone(lower_start)? == 0.0
        && is_half_of(graph, lower_end, x?, pairs)
        && is_half_of(graph, upper_start, x?, pairs)
        && graph.lone(upper_end)? >= 2.0 * pairs as f64;
    if !are_halves || table(graph, sines?, "Sin")? != [positions, frequencies] {
        return None;
    }
    Some(Node::rewritten("Rope", &[x, Some(positions), Some(frequencies)], []))
}
