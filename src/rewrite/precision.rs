//! The `precision` option: a half-precision model in float32, or a float32 model's products in float16.

use super::retype::{Conversion, Retyping};
use crate::bind::Rules;
use crate::ir::{Constant, DType, Graph, Node};
use crate::ops::AttendInput;

/// Products and convolutions, in any domain.
const PRODUCTS: &[&str] = &[
    "BlockMatMul",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "Gemm",
    "Linear",
    "MatMul",
    "MatMulNBits",
    "NhwcConv",
];
const ATTENTIONS: &[&str] = &["Attend", "Attention", "MultiHeadAttention"];
/// Like moves, these give the same result in either type.
const SELECTIONS: &[&str] = &["MaxPool", "Relu"];

pub fn all_in_float32(graph: &mut Graph, rules: &Rules) {
    let retyping = Retyping { from: DType::is_half, to: DType::F32, conversion: |_, _| Conversion::Cast };
    retyping.apply(graph, rules, &vec![true; graph.nodes.len()]);
}

/// Masks hide keys with float32's lowest value, which must not become an infinity.
fn conversion(node: &Node, index: usize) -> Conversion {
    let mask = match node.op_type.as_str() {
        "Attend" if index > AttendInput::Mask as usize => return Conversion::None,
        "Attend" => AttendInput::Mask as usize,
        "Attention" if node.domain.is_empty() => 3,
        "Attention" | "MultiHeadAttention" => 5,
        _ => return Conversion::Cast,
    };
    if index == mask { Conversion::Saturate } else { Conversion::Cast }
}

fn overflows_float16(constant: &Constant) -> bool {
    let overflows = |&bytes: &[u8; 4]| (65520.0..f32::INFINITY).contains(&f32::from_le_bytes(bytes).abs());
    constant.dtype == DType::F32
        && constant.load().is_ok_and(|all| all.bytes().as_chunks().0.iter().any(overflows))
}

pub fn products_in_float16(graph: &mut Graph, rules: &Rules) {
    // Positions and other counts are whole numbers, of which float16 holds too few.
    let mut is_count = vec![false; graph.values.len()];
    let mut is_narrow = vec![false; graph.values.len()];
    let mut chosen = Vec::new();
    for node in &graph.nodes {
        let first = node.inputs.first().copied().flatten();
        let is_move = node.only_moves() || node.is_any_of(SELECTIONS);
        let counts = first.is_some_and(|first| {
            let is_integer = graph.values[first].dtype.is_some_and(DType::is_int);
            (is_move || node.is_standard("Cast")) && (is_count[first] || is_integer)
        });
        let fits = |value: usize| {
            !is_count[value] && !graph.values[value].constant.as_deref().is_some_and(overflows_float16)
        };
        let op_type = node.op_type.as_str();
        let is_chosen = if PRODUCTS.contains(&op_type) {
            node.reads().all(fits)
        } else if ATTENTIONS.contains(&op_type) {
            node.reads().all(|value| graph.values[value].constant.is_none() || fits(value))
        } else {
            is_move && first.is_some_and(|first| is_narrow[first])
        };
        for value in node.writes() {
            is_count[value] = counts || node.is_standard("Range");
            is_narrow[value] = is_chosen;
        }
        chosen.push(is_chosen);
    }
    Retyping { from: |dtype| dtype == DType::F32, to: DType::F16, conversion }.apply(graph, rules, &chosen);
}
