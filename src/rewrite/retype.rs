//! Has chosen nodes compute in another float type, with casts where they meet the rest of the graph.

use std::collections::HashMap;
use std::sync::Arc;

use crate::bind::{Lowering, Rules, Source};
use crate::ir::{Attribute, Constant, DType, Graph, Node, Value, ValueId};

/// Operators that only move their first input's elements, or read its shape.
const MOVES: &[&str] = &[
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Shape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

/// How an input reaches a node's new type.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Conversion {
    /// It stays as it is.
    None,
    Cast,
    /// Finite values stay finite in float16.
    Saturate,
}

pub struct Retyping {
    /// The types that are replaced.
    pub from: fn(DType) -> bool,
    /// float32 or float16.
    pub to: DType,
    /// For a node and the index of one of its inputs.
    pub conversion: fn(&Node, usize) -> Conversion,
}

impl Node {
    pub(super) fn is_any_of(&self, op_types: &[&str]) -> bool {
        op_types.iter().any(|op_type| self.is_standard(op_type))
    }

    pub(super) fn only_moves(&self) -> bool {
        self.is_any_of(MOVES)
    }
}

/// The attribute `to` of a Cast to float32 or float16.
fn cast_target(dtype: DType) -> (String, Attribute) {
    let code = (1..=16).find(|&code| DType::from_onnx(code) == Some(dtype));
    ("to".into(), Attribute::Int(code.expect("ONNX has every float type")))
}

fn cast(name: &str, from: ValueId, to: ValueId, dtype: DType) -> Node {
    Node {
        name: name.into(),
        op_type: "Cast".into(),
        version: 13,
        inputs: vec![Some(from)],
        outputs: vec![Some(to)],
        attributes: vec![cast_target(dtype)],
        ..Node::default()
    }
}

/// Whether the node may write into one of the caller's buffers, as into a key-value cache.
fn updates_an_input(graph: &Graph, lowering: &Lowering) -> bool {
    lowering.updates.iter().any(|&(operand, _)| {
        matches!(&lowering.operands[operand], Some((Source::Value(value), _)) if graph.inputs.contains(value))
    })
}

impl Retyping {
    /// A new value that stands for `value` in the new type.
    fn twin(&self, graph: &mut Graph, value: ValueId) -> ValueId {
        let old = graph.values[value].clone();
        let constant = old.constant.clone().map(|constant| Arc::new(Constant::converted(constant, self.to)));
        graph.add_value(Value { dtype: Some(self.to), constant, ..old })
    }

    /// Retypes each node whose entry in `chosen` is set, if it still binds. Its old outputs become casts
    /// of the new ones, which disappear if only other retyped nodes read them.
    pub fn apply(&self, graph: &mut Graph, rules: &Rules, chosen: &[bool]) {
        let mut uses = graph.use_counts();
        let mut twins = HashMap::new();
        for (old, &is_chosen) in std::mem::take(&mut graph.nodes).into_iter().zip(chosen) {
            let has_body =
                old.attributes.iter().any(|(_, attribute)| matches!(attribute, Attribute::Body(_)));
            let is_replaced =
                |graph: &Graph, value: ValueId| graph.values[value].dtype.is_some_and(self.from);
            let is_affected = old.reads().chain(old.writes()).any(|value| is_replaced(graph, value));
            // The elements of a sequence or an optional keep their type, as a body's inputs and outputs do.
            let has_container =
                old.reads().chain(old.writes()).any(|value| graph.values[value].contains.is_some());
            if !is_chosen || !is_affected || has_body || has_container || old.is_standard("BitCast") {
                graph.nodes.push(old);
                continue;
            }
            let is_bound_to_a_buffer =
                rules.bind_node(graph, &old, &uses).is_ok_and(|lowering| updates_an_input(graph, &lowering));
            if is_bound_to_a_buffer {
                graph.nodes.push(old);
                continue;
            }

            let mut new = old.clone();
            for (index, input) in new.inputs.iter_mut().enumerate() {
                let conversion = (self.conversion)(&old, index);
                let Some(value) = input.filter(|&value| is_replaced(graph, value)) else { continue };
                if conversion == Conversion::None {
                    continue;
                }
                *input = Some(*twins.entry((value, conversion)).or_insert_with(|| {
                    let twin = self.twin(graph, value);
                    if graph.values[twin].constant.is_none() {
                        let mut node = cast(&old.name, value, twin, self.to);
                        if conversion == Conversion::Saturate {
                            node = Node {
                                name: node.name,
                                outputs: node.outputs,
                                ..Node::rewritten("Saturate", &node.inputs, [])
                            };
                        }
                        graph.nodes.push(node);
                    }
                    twin
                }));
            }
            let mut results = Vec::new();
            for output in new.outputs.iter_mut().flatten() {
                if is_replaced(graph, *output) {
                    let twin = self.twin(graph, *output);
                    results.push((*output, twin));
                    *output = twin;
                }
            }
            if new.is_standard("Cast") && !results.is_empty() {
                new.attributes = vec![cast_target(self.to)];
            }
            uses.resize(graph.values.len(), 1);
            for &(value, twin) in &results {
                uses[twin] = uses[value];
            }
            if rules.bind_node(graph, &new, &uses).is_err() {
                graph.nodes.push(old);
                continue;
            }
            graph.nodes.push(new);
            for (value, twin) in results {
                let dtype = graph.values[value].dtype.expect("it was chosen by its type");
                graph.nodes.push(cast(&old.name, twin, value, dtype));
                twins.insert((value, Conversion::Cast), twin);
            }
        }
        graph.prune();
    }
}
