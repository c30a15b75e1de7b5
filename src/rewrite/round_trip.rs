//! `DequantizeLinear(QuantizeLinear(x))`, which only rounds and clips, and so needs no integers.

use std::collections::HashMap;

use super::Matcher;
use crate::ir::{Attribute, DType, Graph, Node};

/// The one constant scale of a QuantizeLinear or DequantizeLinear node, and its zero point.
fn parameters(graph: &Matcher, node: &Node) -> Option<(f64, f64)> {
    let scale = node.inputs[1]?;
    if graph.dtype(scale)? != DType::F32 {
        return None;
    }
    let zero = match node.inputs.get(2).copied().flatten() {
        Some(zero) => graph.lone(zero)?,
        None => 0.0,
    };
    Some((graph.lone(scale)?, zero))
}

pub fn quantize_and_dequantize(graph: &Matcher, last: &Node) -> Option<Node> {
    if !last.is_standard("DequantizeLinear") {
        return None;
    }
    let codes = last.inputs[0]?;
    let first = graph.producer(codes).filter(|node| node.is_standard("QuantizeLinear"))?;
    // Where the codes are needed anyway, they are less to read than the floats.
    if graph.readers(codes).any(|reader| reader.is_rewritten("Int8Conv") || reader.is_rewritten("Int8Gemm")) {
        return None;
    }
    let x = first.inputs[0]?;
    let code_type = graph.dtype(codes)?;
    if !code_type.is_int() || graph.dtype(x)? != DType::F32 || graph.dtype(last.outputs[0]?)? != DType::F32 {
        return None;
    }
    let (first_scale, first_zero) = parameters(graph, first)?;
    let (last_scale, last_zero) = parameters(graph, last)?;
    let (least, most) = code_type.extremes();
    let attributes = [
        ("step", first_scale),
        ("least", least.to_f64() - first_zero),
        ("most", most.to_f64() - first_zero),
        ("shift", first_zero - last_zero),
        ("scale", last_scale),
    ];
    let attributes = attributes.map(|(name, value)| (name, Attribute::Float(value as f32)));
    Some(Node::rewritten("RoundTrip", &[Some(x)], attributes))
}

/// A round trip's attributes, as bits so that they can be compared and hashed.
fn numbers(node: &Node) -> [u32; 5] {
    std::array::from_fn(|at| match node.attributes[at].1 {
        Attribute::Float(value) => value.to_bits(),
        _ => unreachable!("a round trip has only numbers"),
    })
}

/// Whether a second round trip with these numbers would change nothing.
fn is_idempotent(numbers: [u32; 5]) -> bool {
    let [step, least, most, shift, scale] = numbers.map(f32::from_bits);
    step == scale && shift == 0.0 && step.is_normal() && (step * (most - least)).is_finite()
}

/// Drops the round trips that repeat another. ONNX Runtime gives each reader its own DequantizeLinear,
/// and the quantizer rounds again after every change of shape.
pub fn drop_repeats(graph: &mut Graph) {
    const MOVES: &[&str] = &["Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];
    let mut firsts = HashMap::new();
    let mut rounded_by = HashMap::new();
    let mut replacements = HashMap::new();
    for node in &mut graph.nodes {
        for input in &mut node.inputs {
            *input = replacements.get(input).copied().unwrap_or(*input);
        }
        if MOVES.iter().any(|op_type| node.is_standard(op_type))
            && let Some(&earlier) = rounded_by.get(&node.inputs[0])
        {
            rounded_by.insert(node.outputs[0], earlier);
        }
        if !node.is_rewritten("RoundTrip") {
            continue;
        }
        let input = node.inputs[0];
        let output = node.outputs[0];
        let numbers = numbers(node);
        if is_idempotent(numbers) && rounded_by.get(&input) == Some(&numbers) {
            replacements.insert(output, input);
        } else {
            replacements.insert(output, *firsts.entry((input, numbers)).or_insert(output));
            rounded_by.insert(output, numbers);
        }
    }
    graph.prune();
}
