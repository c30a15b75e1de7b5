//! One row of the operator table.

use std::ops::RangeFrom;

use crate::bind::Bind;

pub struct Operator {
    pub domain: &'static str,
    pub name: &'static str,
    /// The definitions that `bind` handles, by the opset in which each appeared.
    pub versions: RangeFrom<u32>,
    /// What it refuses or does differently, for `docs/operators.md`.
    #[cfg_attr(not(test), allow(dead_code))]
    pub limits: &'static str,
    pub bind: Bind,
}

pub const fn op(name: &'static str, versions: RangeFrom<u32>, bind: Bind) -> Operator {
    Operator { domain: "", name, versions, limits: "", bind }
}

impl Operator {
    pub const fn domain(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    pub const fn limits(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }
}
