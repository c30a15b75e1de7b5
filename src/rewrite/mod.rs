//! Finds, in a plain export, the patterns that MLX has fused calls for.
//!
//! The provider sees a graph before ONNX Runtime's own fusions. A rewrite emits ordinary nodes, and
//! is dropped if they do not bind, so it never changes what is supported.

mod attention;
mod block_matmul;
mod gelu;
mod group_norm;
mod int8_layer;
mod int8_matmul;
mod layer_norm;
mod linear;
mod matcher;
mod padded_conv;
mod precision;
mod retype;
mod rms_norm;
mod rotary;
mod round_trip;
mod shared_input;
mod silu;
mod sizes;
mod statistics;

use std::sync::Arc;

use matcher::Matcher;

use crate::bind::Rules;
use crate::config::Precision;
use crate::ir::{Attribute, Graph, Node};

/// Looks back from a pattern's last node, and returns the node to take its place.
type Pattern = fn(&Matcher, &Node) -> Option<Node>;

/// In order. Those without a name only extend an earlier one's result, and are not reported.
const PATTERNS: &[(Option<&str>, Pattern)] = &[
    (Some("layer norm"), layer_norm::normalization),
    (Some("rms norm"), rms_norm::normalization),
    (None, layer_norm::casts),
    (None, layer_norm::gain),
    (None, layer_norm::bias),
    (Some("gelu"), gelu::erf_form),
    (Some("gelu"), gelu::tanh_form),
    (Some("rotary"), rotary::rotate_half),
    (None, rotary::from_positions),
    (Some("attention"), attention::scaled_dot_product),
    (Some("silu"), silu::swish),
    (None, silu::gated),
    (Some("quantized product"), block_matmul::dequantized_weights),
    (None, int8_layer::product),
    (Some("int8 convolution"), int8_layer::convolution),
    (Some("int8 product"), int8_matmul::scaled_integer_product),
    (Some("quantization round trip"), round_trip::quantize_and_dequantize),
    (Some("linear"), linear::matmul_with_addend),
    (None, linear::scale),
    (Some("linear"), linear::scaled_matmul),
    (Some("group norm"), group_norm::reshaped_instance_norm),
    (Some("padded convolution"), padded_conv::zero_padding),
];

/// Rewrites the graph and its bodies, and names each rewrite made.
pub fn apply(graph: &mut Graph, rules: &Rules, precision: Precision) -> Vec<&'static str> {
    let mut applied = Vec::new();
    graph.prune();
    for (_, attribute) in graph.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        if let Attribute::Body(body) = attribute {
            applied.extend(apply(&mut Arc::make_mut(body).graph, rules, precision));
        }
    }
    sizes::fold(graph);
    for &(name, pattern) in PATTERNS {
        let matcher = Matcher::new(graph);
        let replace = |(index, last): (usize, &Node)| {
            let node =
                Node { name: last.name.clone(), outputs: last.outputs.clone(), ..pattern(&matcher, last)? };
            rules.bind_node(graph, &node, &matcher.uses).is_ok().then_some((index, node))
        };
        let replacements: Vec<_> = graph.nodes.iter().enumerate().filter_map(replace).collect();
        for (index, node) in replacements {
            graph.nodes[index] = node;
            applied.extend(name);
        }
        graph.prune();
    }
    round_trip::drop_repeats(graph);
    if precision == Precision::Float32 {
        precision::all_in_float32(graph, rules);
    } else {
        statistics::widen(graph, rules);
    }
    if precision == Precision::Float16 {
        precision::products_in_float16(graph, rules);
    }
    attention::keep_masks_finite(graph);
    if rules.device.pays_for_each_dispatch() {
        shared_input::merge_products(graph, rules);
    }
    applied
}
