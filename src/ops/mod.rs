//! The operator table. Each family's file lists its own rows; see `docs/adding-an-operator.md`.

mod activation;
mod arithmetic;
mod cast;
mod channel_norm;
mod control_flow;
mod conv;
mod deform_conv;
mod determinant;
mod einsum;
mod embedding;
mod encoders;
mod features;
mod gather;
mod generate;
mod grid;
mod linear_models;
mod llm;
mod logic;
mod loss;
mod matmul;
mod named_activation;
mod norm;
mod pad;
mod pool;
mod quantize;
mod quantized;
mod random;
mod rank;
mod rearrange;
mod recurrent;
mod reduce;
mod reshape;
mod resize;
mod retired;
mod rewritten;
mod rewritten_attention;
mod roi;
mod scatter;
mod select;
mod signal;
mod slice;
mod suppress;
mod svm;
mod transcendental;
mod unroll;
mod window;

use std::collections::HashMap;
use std::ops::RangeFrom;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
pub use rewritten::DOMAIN as REWRITTEN;
pub use rewritten_attention::AttendInput;

use crate::bind::Bind;
use crate::ir::Node;

const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    cast::OPERATORS,
    channel_norm::OPERATORS,
    control_flow::OPERATORS,
    conv::OPERATORS,
    determinant::OPERATORS,
    einsum::OPERATORS,
    deform_conv::OPERATORS,
    embedding::OPERATORS,
    encoders::OPERATORS,
    features::OPERATORS,
    gather::OPERATORS,
    generate::OPERATORS,
    grid::OPERATORS,
    roi::OPERATORS,
    suppress::OPERATORS,
    llm::attention::OPERATORS,
    llm::experts::OPERATORS,
    llm::group_query::OPERATORS,
    llm::multi_head::OPERATORS,
    llm::quantized::OPERATORS,
    llm::rms_norm::OPERATORS,
    llm::rotary::OPERATORS,
    llm::tensor_scatter::OPERATORS,
    linear_models::OPERATORS,
    logic::OPERATORS,
    loss::OPERATORS,
    matmul::OPERATORS,
    norm::OPERATORS,
    pad::OPERATORS,
    pool::OPERATORS,
    quantize::OPERATORS,
    quantized::OPERATORS,
    random::OPERATORS,
    rank::OPERATORS,
    rearrange::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    reshape::OPERATORS,
    resize::OPERATORS,
    retired::OPERATORS,
    rewritten::OPERATORS,
    scatter::OPERATORS,
    select::OPERATORS,
    signal::OPERATORS,
    slice::OPERATORS,
    svm::OPERATORS,
    transcendental::OPERATORS,
];

/// What an operator's file imports.
mod prelude {
    pub use anyhow::{Context, Result, bail, ensure};
    pub use itertools::Itertools;

    pub(super) use super::{Operator, op};
    pub use crate::bind::types::*;
    pub use crate::bind::{Binder, Bound, Datum, Frame, Operand};
    pub use crate::ir::shape::{self, Span};
    pub use crate::ir::{DType, Number, Shape, Tensor};
    pub use crate::mlx::{Array, Reduction};
}

struct Operator {
    domain: &'static str,
    name: &'static str,
    /// The definitions that `bind` handles, by the opset in which each appeared.
    versions: RangeFrom<u32>,
    /// What it refuses or does differently, for `docs/operators.md`.
    #[cfg_attr(not(test), allow(dead_code))]
    limits: &'static str,
    bind: Bind,
}

const fn op(name: &'static str, versions: RangeFrom<u32>, bind: Bind) -> Operator {
    Operator { domain: "", name, versions, limits: "", bind }
}

impl Operator {
    const fn domain(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    const fn limits(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }
}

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
