//! `Cast(MatMulInteger(codes, weights)) * (scale * weight_scale)`, as dynamic quantization spells a product.

use super::Matcher;
use crate::ir::Node;

pub fn scaled_integer_product(graph: &Matcher, last: &Node) -> Option<Node> {
    last.either_way("Mul", |sums, scales| {
        let [sums] = graph.inner(sums)?.operands("Cast")?;
        let [codes, weights, zero, weight_zero] = graph.inner(sums)?.operands("MatMulInteger")?;
        // Its scale and zero point are then sure to be scalars.
        let source = graph.producer(codes).filter(|node| node.is_standard("DynamicQuantizeLinear"))?;
        graph.producer(scales)?.either_way("Mul", |scale, weight_scale| {
            if source.outputs != [codes, scale, zero].map(Some) {
                return None;
            }
            let inputs = [codes, weights, scale, zero, weight_scale, weight_zero];
            Some(Node::rewritten("Int8MatMul", &inputs.map(Some), []))
        })
    })
}
