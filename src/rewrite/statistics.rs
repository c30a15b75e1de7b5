//! Keeps float16 statistics from overflowing, however a norm is spelled.
//!
//! The square of anything over 256 is infinite in float16. So the products that feed a sum, the sum, and what
//! follows until it has scaled something back, are computed in float32.

use super::retype::{Conversion, Retyping};
use crate::bind::Rules;
use crate::ir::{DType, Graph, Node, ValueId};

/// Reductions whose results can exceed their operands.
const SUMS: &[&str] = &["ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare", "GlobalLpPool", "CumSum"];
const MEANS: &[&str] = &["AveragePool", "GlobalAveragePool", "ReduceMean"];
/// Elementwise operators that pass on the size of an operand.
const ARITHMETIC: &[&str] = &[
    "Abs",
    "Add",
    "Clip",
    "Concat",
    "Div",
    "Max",
    "Mean",
    "Min",
    "Mul",
    "Neg",
    "Pad",
    "Pow",
    "Reciprocal",
    "Relu",
    "Sqrt",
    "Sub",
    "Sum",
    "Tile",
    "Where",
];

/// What a value that follows from a sum is in proportion to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Statistic {
    /// The data, as a mean or a standard deviation is.
    Linear,
    /// Its square, as a variance is.
    Squared,
}

fn is_computed(graph: &Graph, value: ValueId) -> bool {
    graph.values[value].constant.is_none()
}

fn exponent(graph: &Graph, node: &Node) -> Option<f64> {
    let [_, exponent] = node.operands("Pow")?;
    let exponent = graph.values[exponent].constant.as_ref().filter(|constant| constant.size() == 1)?;
    Some(exponent.load().ok()?.floats()[0])
}

fn takes_root(graph: &Graph, node: &Node) -> bool {
    node.is_standard("Sqrt") || exponent(graph, node).is_some_and(|exponent| exponent.abs() < 1.0)
}

/// Whether the node is a square, or may be one under another spelling.
fn multiplies_data(graph: &Graph, node: &Node) -> bool {
    match node.operands::<2>("Mul") {
        Some(factors) => factors.iter().all(|&factor| is_computed(graph, factor)),
        None => {
            node.is_standard("Pow") && !exponent(graph, node).is_some_and(|exponent| exponent.abs() <= 1.0)
        }
    }
}

fn passes_size_on(graph: &Graph, node: &Node) -> bool {
    let widens =
        node.is_standard("Cast") && node.writes().all(|value| graph.values[value].dtype == Some(DType::F32));
    node.is_any_of(ARITHMETIC) || node.only_moves() && !node.is_standard("Shape") || widens
}

/// What is left of a statistic after this node. A product or quotient with other data scales that back.
fn after(graph: &Graph, node: &Node, statistic: Statistic) -> Option<Statistic> {
    if takes_root(graph, node) {
        return Some(Statistic::Linear);
    }
    let pair = node.operands::<2>("Mul").or(node.operands("Div"));
    match pair {
        Some([a, b])
            if statistic == Statistic::Linear && a != b && is_computed(graph, a) && is_computed(graph, b) =>
        {
            None
        }
        _ if multiplies_data(graph, node) => Some(Statistic::Squared),
        _ => Some(statistic),
    }
}

pub fn widen(graph: &mut Graph, rules: &Rules) {
    if !graph.values.iter().any(|value| value.dtype == Some(DType::F16)) {
        return;
    }
    let mut chosen = vec![false; graph.nodes.len()];
    let mut holds_product = vec![false; graph.values.len()];
    let mut statistics = vec![None; graph.values.len()];
    for (node, chosen) in graph.nodes.iter().zip(&mut chosen) {
        let reads_product = node.reads().any(|value| holds_product[value]);
        let given = node.reads().filter_map(|value| statistics[value]).max();
        let mut statistic = None;
        if node.is_any_of(SUMS) || node.is_any_of(MEANS) && (reads_product || given.is_some()) {
            *chosen = true;
            let is_squared = reads_product || node.is_standard("ReduceSumSquare");
            statistic = given.max(Some(if is_squared { Statistic::Squared } else { Statistic::Linear }));
        } else if passes_size_on(graph, node) {
            *chosen = given.is_some();
            statistic = given.and_then(|given| after(graph, node, given));
            let is_scaled_back = given.is_some() && statistic.is_none() && node.is_standard("Div");
            let is_product =
                multiplies_data(graph, node) || reads_product && !is_scaled_back && !takes_root(graph, node);
            node.writes().for_each(|value| holds_product[value] = is_product);
        }
        for value in node.writes().filter(|&value| graph.values[value].dtype.is_some_and(DType::is_float)) {
            statistics[value] = statistic;
        }
    }
    let mut is_wanted_wide = vec![false; graph.values.len()];
    for (node, chosen) in graph.nodes.iter().zip(&mut chosen).rev() {
        *chosen |= node.writes().any(|value| holds_product[value] && is_wanted_wide[value]);
        node.reads().for_each(|value| is_wanted_wide[value] |= *chosen);
    }
    let retyping =
        Retyping { from: |dtype| dtype == DType::F16, to: DType::F32, conversion: |_, _| Conversion::Cast };
    retyping.apply(graph, rules, &chosen);
}
