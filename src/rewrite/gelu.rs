//! `0.5 * x * (1 + erf(x / sqrt(2)))`, with the three factors in any order.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use itertools::Itertools;

use super::Matcher;
use crate::ir::{Node, ValueId};

/// `x`, if the value is `1 + erf(x / sqrt(2))`.
fn gate_of(graph: &Matcher, gate: ValueId) -> Option<ValueId> {
    let [scaled] = graph.inner(graph.beside(graph.inner(gate)?, "Add", 1.0)?)?.operands("Erf")?;
    let scaling = graph.inner(scaled)?;
    let divided = scaling.operands("Div").filter(|&[_, divisor]| graph.is(divisor, SQRT_2));
    divided.map(|[x, _]| x).or_else(|| graph.beside(scaling, "Mul", FRAC_1_SQRT_2))
}

pub fn erf_form(graph: &Matcher, last: &Node) -> Option<Node> {
    let x = last.either_way("Mul", |product, third| {
        let [first, second] = graph.inner(product)?.operands("Mul")?;
        let mut orders = [first, second, third].into_iter().permutations(3);
        orders
            .find_map(|order| gate_of(graph, order[0]).filter(|&x| x == order[1] && graph.is(order[2], 0.5)))
    })?;
    Some(Node { op_type: "Gelu".into(), version: 20, inputs: vec![Some(x)], ..Node::default() })
}
