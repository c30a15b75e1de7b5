//! `0.5 * x * (1 + erf(x / sqrt(2)))` and its approximation by tanh, with the three factors in any order.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use itertools::Itertools;

use super::Matcher;
use crate::ir::{Attribute, Node, ValueId};

/// Coefficients, from the constant's up.
type Cubic = [f64; 4];

/// Deeper than any spelling of the two arguments.
const MOST_DEPTH: usize = 6;

fn product(a: Cubic, b: Cubic) -> Option<Cubic> {
    let mut result = [0.0; 4];
    for (i, j) in (0..4).cartesian_product(0..4).filter(|&(i, j)| a[i] != 0.0 && b[j] != 0.0) {
        *result.get_mut(i + j)? += a[i] * b[j];
    }
    Some(result)
}

/// The value as a polynomial in `x`, however it is factored.
fn cubic(graph: &Matcher, value: ValueId, x: ValueId, depth: usize) -> Option<Cubic> {
    if value == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(constant) = graph.scalar(value) {
        return Some([constant, 0.0, 0.0, 0.0]);
    }
    if depth >= MOST_DEPTH {
        return None;
    }
    let node = graph.inner(value)?;
    let [a, b] = node.operands(&node.op_type)?;
    let a = cubic(graph, a, x, depth + 1)?;
    let other = || cubic(graph, b, x, depth + 1);
    match node.op_type.as_str() {
        "Add" => other().map(|b| std::array::from_fn(|power| a[power] + b[power])),
        "Mul" => product(a, other()?),
        "Div" => graph.scalar(b).map(|divisor| a.map(|coefficient| coefficient / divisor)),
        "Pow" if graph.scalar(b) == Some(2.0) => product(a, a),
        "Pow" if graph.scalar(b) == Some(3.0) => product(a, product(a, a)?),
        _ => None,
    }
}

/// `x`, if the node gives `0.5 * x * (1 + function(argument(x)))`.
fn gated(graph: &Matcher, last: &Node, function: &str, argument: Cubic) -> Option<ValueId> {
    let is_gate_of = |gate, x| {
        let [inner] = graph.inner(graph.beside(graph.inner(gate)?, "Add", 1.0)?)?.operands(function)?;
        let found = cubic(graph, inner, x, 0)?;
        found.iter().zip(argument).all(|(&found, wanted)| graph.is_close(x, found, wanted)).then_some(x)
    };
    last.either_way("Mul", |product, third| {
        let [first, second] = graph.inner(product)?.operands("Mul")?;
        let orders = [first, second, third].into_iter().permutations(3);
        orders.filter(|order| graph.is(order[2], 0.5)).find_map(|order| is_gate_of(order[0], order[1]))
    })
}

pub fn erf_form(graph: &Matcher, last: &Node) -> Option<Node> {
    let x = gated(graph, last, "Erf", [0.0, FRAC_1_SQRT_2, 0.0, 0.0])?;
    Some(Node { op_type: "Gelu".into(), version: 20, inputs: vec![Some(x)], ..Node::default() })
}

pub fn tanh_form(graph: &Matcher, last: &Node) -> Option<Node> {
    let x = gated(graph, last, "Tanh", [0.0, 1.0, 0.0, 0.044715].map(|term| term * FRAC_2_PI.sqrt()))?;
    let attributes = vec![("approximate".into(), Attribute::String("tanh".into()))];
    Some(Node { op_type: "Gelu".into(), version: 20, inputs: vec![Some(x)], attributes, ..Node::default() })
}
