//! Finds the float64 work that the host does for a GPU: scalars, and tables that follow from shapes.

use std::sync::Arc;

use crate::bind::Rules;
use crate::ir::{Attribute, DType, Graph, Node, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Claiming,
    /// Any float64 node that is there was claimed as a table, though what made it one may lie outside the
    /// partition.
    Compiling,
}

fn is_scalar(value: &Value) -> bool {
    value.declared_shape.as_ref().is_some_and(|dims| dims.iter().all(|&dim| dim == 1))
}

fn reads_only_a_shape(node: &Node) -> bool {
    node.domain.is_empty() && matches!(node.op_type.as_str(), "Shape" | "Size")
}

fn has_bodies(node: &Node) -> bool {
    node.attributes.iter().any(|(_, attribute)| matches!(attribute, Attribute::Body(_)))
}

/// For each node, whether it reads nothing but constants, scalar inputs, shapes, and the results of such nodes.
fn tables(graph: &Graph) -> Vec<bool> {
    let mut is_known: Vec<_> =
        graph.values.iter().map(|value| value.constant.is_some() || is_scalar(value)).collect();
    let mut is_table = Vec::new();
    for node in &graph.nodes {
        let makes_tensors = node.writes().all(|value| graph.values[value].dtype.is_some());
        let follows = makes_tensors && !has_bodies(node) && node.reads().all(|value| is_known[value]);
        node.writes().for_each(|value| is_known[value] = follows || reads_only_a_shape(node));
        is_table.push(follows);
    }
    is_table
}

/// Sets [`Node::is_for_the_host`], in bodies too.
pub fn mark(graph: &mut Graph, rules: &Rules, stage: Stage) {
    let is_float64 = |value: &Value| value.dtype == Some(DType::F64);
    if rules.device.supports(DType::F64) {
        return;
    }
    for (_, attribute) in graph.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        if let Attribute::Body(body) = attribute {
            mark(&mut Arc::make_mut(body).graph, rules, stage);
        }
    }
    if !graph.values.iter().any(is_float64) {
        return;
    }
    let uses = graph.use_counts();
    // What feeds such a node joins it, since waiting for the device would cost more.
    let mut is_wanted = vec![false; graph.values.len()];
    for (index, is_table) in tables(graph).into_iter().enumerate().rev() {
        let node = &graph.nodes[index];
        let has_float64 = node.reads().chain(node.writes()).any(|value| is_float64(&graph.values[value]));
        let must = has_float64
            && (is_table || stage == Stage::Compiling)
            && rules.bind_node(graph, node, &uses).is_err();
        let may = is_table && node.writes().any(|value| is_wanted[value]);
        if must || may {
            node.reads().for_each(|value| is_wanted[value] |= !reads_only_a_shape(node));
            graph.nodes[index].is_for_the_host = true;
        }
    }
}
