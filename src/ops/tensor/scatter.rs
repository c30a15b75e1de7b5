//! Writing elements by index.

use crate::mlx::IndexTuples;
use crate::ops::prelude::*;

const REPEATS: &str = "Without a reduction, a GPU keeps any one of the updates to a repeated index";

pub const OPERATORS: &[Operator] = &[
    op("Scatter", 9.., scatter_elements).limits(REPEATS),
    op("ScatterElements", 11.., scatter_elements).limits(REPEATS),
    op("ScatterND", 11.., |node| scatter(node, |tuples, dims| IndexTuples::of_tuples(tuples, dims, 0)))
        .limits(REPEATS),
];

const REDUCTIONS: &[(&str, Option<Reduction>)] = &[
    ("none", None),
    ("add", Some(Reduction::Sum)),
    ("mul", Some(Reduction::Product)),
    ("max", Some(Reduction::Max)),
    ("min", Some(Reduction::Min)),
];

fn scatter_elements(node: &mut Binder) -> Bound {
    let axis = node.attr_or("axis", 0)?;
    scatter(node, move |indices, dims| IndexTuples::along(indices, dims, axis))
}

fn scatter(node: &mut Binder, locate: impl Fn(&Array, &[i64]) -> Result<IndexTuples> + 'static) -> Bound {
    let reduction = node.choice("reduction", REDUCTIONS)?;
    let types = if reduction.is_some() { NATIVE } else { ANY };
    let data = node.tensor(0, types)?;
    let indices = node.tensor(1, INDEX)?;
    let updates = node.tensor(2, types)?;
    let lowering = node.computes(move |frame| {
        frame[data].scatter(&locate(&frame[indices], frame[data].shape())?, &frame[updates], reduction)
    })?;
    Ok(lowering.updating(data, 0))
}
