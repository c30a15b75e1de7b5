//! The operator table. Each family's file lists its own rows; see `docs/adding-an-operator.md`.

mod common;
mod control_flow;
mod fused;
mod legacy;
mod math;
mod ml;
mod nn;
mod operator;
mod panels;
mod prelude;
mod quant;
mod sequence;
mod signal;
mod tensor;
mod transformer;
mod vision;

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
pub use common::REWRITTEN;
pub use fused::attention::AttendInput;
pub use tensor::slice::span as slice_span;

use self::operator::Operator;
use crate::bind::Bind;
use crate::ir::Node;

const FAMILIES: &[&[Operator]] = &[
    control_flow::OPERATORS,
    fused::layers::OPERATORS,
    legacy::OPERATORS,
    math::arithmetic::OPERATORS,
    math::cast::OPERATORS,
    math::determinant::OPERATORS,
    math::einsum::OPERATORS,
    math::logic::OPERATORS,
    math::matmul::OPERATORS,
    math::reduce::OPERATORS,
    math::topk::OPERATORS,
    math::transcendental::OPERATORS,
    ml::linear::OPERATORS,
    ml::lookup::OPERATORS,
    ml::preprocess::OPERATORS,
    ml::svm::OPERATORS,
    ml::trees::OPERATORS,
    nn::activation::OPERATORS,
    nn::causal_conv::OPERATORS,
    nn::channel_norm::OPERATORS,
    nn::conv::OPERATORS,
    nn::deform_conv::OPERATORS,
    nn::loss::OPERATORS,
    nn::norm::OPERATORS,
    nn::pool::OPERATORS,
    nn::rms_norm::OPERATORS,
    nn::rnn::cells::OPERATORS,
    quant::float_weights::OPERATORS,
    quant::int8_conv::OPERATORS,
    quant::int8_matmul::OPERATORS,
    quant::nbits::OPERATORS,
    quant::qdq::OPERATORS,
    quant::qlinear::OPERATORS,
    sequence::OPERATORS,
    signal::OPERATORS,
    tensor::data_dependent::OPERATORS,
    tensor::gather::OPERATORS,
    tensor::generate::OPERATORS,
    tensor::pad::OPERATORS,
    tensor::random::OPERATORS,
    tensor::rearrange::OPERATORS,
    tensor::reshape::OPERATORS,
    tensor::scatter::OPERATORS,
    tensor::slice::OPERATORS,
    transformer::attention::group_query::OPERATORS,
    transformer::attention::multi_head::OPERATORS,
    transformer::attention::onnx::OPERATORS,
    transformer::attention::packed::OPERATORS,
    transformer::attention::paged::OPERATORS,
    transformer::embedding::OPERATORS,
    transformer::kv_cache::OPERATORS,
    transformer::linear_attention::gates::OPERATORS,
    transformer::linear_attention::operator::OPERATORS,
    transformer::linear_attention::packed::OPERATORS,
    transformer::moe::mixture::OPERATORS,
    transformer::rotary::multimodal::OPERATORS,
    transformer::rotary::operators::OPERATORS,
    vision::grid::OPERATORS,
    vision::nms::OPERATORS,
    vision::resize::OPERATORS,
    vision::roi::OPERATORS,
];

fn table() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

pub fn find(node: &Node) -> Result<Bind> {
    static BY_NAME: LazyLock<HashMap<(&str, &str), &Operator>> =
        LazyLock::new(|| table().map(|operator| ((operator.domain, operator.name), operator)).collect());
    let by_name: &HashMap<(&str, &str), _> = &BY_NAME;
    let operator = by_name.get(&(&node.domain, &node.op_type)).context("the operator is not implemented")?;
    ensure!(
        operator.versions.contains(&node.version),
        "its opset {} definition is not supported",
        node.version
    );
    Ok(operator.bind)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn no_operator_is_listed_twice() {
        assert_eq!(table().map(|operator| (operator.domain, operator.name)).duplicates().collect_vec(), []);
    }

    /// `UPDATE_DOCS=1 cargo test` rewrites the page.
    #[test]
    fn the_operators_page_is_current() {
        const TABLE_HEAD: &str = "| Domain | Operator | From opset | Limits |\n|---|---|---|---|\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/operators.md");
        let page = std::fs::read_to_string(path).unwrap();
        let rows = table()
            .filter(|operator| operator.domain != REWRITTEN)
            .sorted_by_key(|operator| (operator.domain, operator.name));
        let rows = rows.map(|Operator { domain, name, versions, limits, .. }| {
            format!(
                "| {} | {name} | {} | {limits} |\n",
                if domain.is_empty() { "ai.onnx" } else { domain },
                versions.start
            )
        });
        let current = format!("{}{TABLE_HEAD}{}", page.split(TABLE_HEAD).next().unwrap(), rows.format(""));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, &current).unwrap();
        } else {
            assert!(page == current, "docs/operators.md is stale; run UPDATE_DOCS=1 cargo test");
        }
    }
}
