//! `softmax(queries @ transposed_keys * scale + mask) @ values`; the scale and the mask are optional.

use std::collections::HashMap;

use super::Matcher;
use crate::ir::{Attribute, DType, Graph, Node, Value, ValueId};

/// The queries, the transposed keys and the scale.
fn scores(graph: &Matcher, value: ValueId) -> Option<([ValueId; 2], f64)> {
    let (product, scale) = graph.scaled(graph.inner(value)?).unwrap_or((value, 1.0));
    Some((graph.inner(product)?.operands("MatMul")?, scale))
}

pub fn scaled_dot_product(graph: &Matcher, last: &Node) -> Option<Node> {
    let [weights, values] = last.operands("MatMul")?;
    let softmax = graph.inner(weights)?;
    let [logits] = softmax.operands("Softmax")?;
    let masked =
        graph.inner(logits)?.either_way("Add", |unmasked, mask| Some((scores(graph, unmasked)?, Some(mask))));
    let (([queries, keys], scale), mask) = masked.or_else(|| Some((scores(graph, logits)?, None)))?;

    let inputs = [Some(queries), Some(keys), Some(values), mask];
    let mut node = Node::rewritten("Attend", &inputs, [("scale", Attribute::Float(scale as f32))]);
    node.attributes.extend(softmax.attributes.iter().cloned());
    Some(Node { version: softmax.version, ..node })
}

/// Passes each mask through one `FiniteMask`, which all layers share.
pub fn keep_masks_finite(graph: &mut Graph) {
    let mut finite = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        let mask = node.is_rewritten("Attend").then(|| node.inputs[3]).flatten();
        if let Some(mask) =
            mask.filter(|&mask| matches!(graph.values[mask].dtype, Some(DType::F32 | DType::BF16)))
        {
            node.inputs[3] = Some(*finite.entry(mask).or_insert_with(|| {
                let value = graph.add_value(Value { constant: None, ..graph.values[mask].clone() });
                let guard = Node::rewritten("FiniteMask", &[Some(mask)], []);
                graph.nodes.push(Node { name: node.name.clone(), outputs: vec![Some(value)], ..guard });
                value
            }));
        }
        graph.nodes.push(node);
    }
}
