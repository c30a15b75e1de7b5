//! `x @ DequantizeLinear(weights)`, which MLX multiplies as they are. They have blocks along the summed axis,
//! or are 8-bit with one scale for all or for each column.

use super::Matcher;
use crate::ir::{Attribute, Node, ValueId};

fn int(node: &Node, name: &str, default: i64) -> i64 {
    if let Some(&Attribute::Int(value)) = node.attribute(name) { value } else { default }
}

/// The two factors, the axis of the second that is summed over, and any bias.
fn product(node: &Node) -> Option<([ValueId; 2], i64, Option<ValueId>)> {
    if let Some(factors) = node.operands("MatMul") {
        return Some((factors, 0, None));
    }
    let is_one = |name| matches!(node.attribute(name), None | Some(Attribute::Float(1.0)));
    if !node.is_standard("Gemm") || !is_one("alpha") || !is_one("beta") || int(node, "transA", 0) != 0 {
        return None;
    }
    let summed = i64::from(int(node, "transB", 0) != 0);
    Some(([node.inputs[0]?, node.inputs[1]?], summed, node.inputs.get(2).copied().flatten()))
}

pub fn dequantized_weights(graph: &Matcher, last: &Node) -> Option<Node> {
    let ([x, weights], mut summed, bias) = product(last)?;
    let mut source = graph.producer(weights)?;
    if let Some([transposed]) = source.operands("Transpose") {
        let swaps = !matches!(source.attribute("perm"), Some(Attribute::Ints(order)) if *order != [1, 0]);
        if !swaps {
            return None;
        }
        source = graph.producer(transposed)?;
        summed = 1 - summed;
    }
    if source.op_type != "DequantizeLinear" {
        return None;
    }
    let zero_points = source.inputs.get(2).copied().flatten();
    let inputs = [Some(x), source.inputs[0], source.inputs[1], zero_points, bias];
    let axis = int(source, "axis", 1);
    if int(source, "block_size", 0) == 0 {
        let scale = graph.constant(source.inputs[1]?)?;
        let is_by_column = scale.shape.len() == 1 && [1 - summed, -1 - summed].contains(&axis);
        let attributes = [("transB", Attribute::Int(summed))];
        return (scale.size() == 1 || is_by_column)
            .then(|| Node::rewritten("Int8Linear", &inputs, attributes));
    }
    if ![summed, summed - 2].contains(&axis) {
        return None;
    }
    let attributes =
        [("axis", Attribute::Int(summed)), ("block_size", Attribute::Int(int(source, "block_size", 0)))];
    Some(Node::rewritten("BlockMatMul", &inputs, attributes))
}
