//! Finding the largest and smallest elements along an axis.

use crate::mlx::Extreme;
use crate::ops::nn::activation::SoftmaxAxes;
use crate::ops::prelude::*;

const NAN: &str = "Whether NaN wins depends on its position and on the device";

pub const OPERATORS: &[Operator] = &[
    op("ArgMax", 1.., |node| index_of(node, Extreme::Largest)).limits(NAN),
    op("ArgMin", 1.., |node| index_of(node, Extreme::Smallest)).limits(NAN),
    op("Hardmax", 1.., hardmax).limits(NAN),
    op("TopK", 1.., top_k).limits("Always sorted"),
];

fn index_of(node: &mut Binder, extreme: Extreme) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let axis = node.attr_or("axis", 0)?;
    let keep = node.attr_or("keepdims", true)?;
    let last = node.attr_or("select_last_index", false)?;
    node.computes(move |frame| {
        let x = &frame[x];
        // Like the CPU provider, read a scalar as a vector.
        let found = x.with_rank(x.rank().max(1))?.index_of(extreme, axis, last)?;
        let mut dims = Shape::from_slice(found.shape());
        if !keep || x.rank() == 0 {
            dims.remove(found.axis(axis)?);
        }
        found.reshape(&dims)
    })
}

fn hardmax(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let axes = SoftmaxAxes::new(node)?;
    node.computes(move |frame| {
        axes.apply(&frame[x], |x, axis| {
            if x.dim(axis)? == 0 {
                return Ok(x.clone());
            }
            let positions =
                Array::iota(x.dim(axis)?, DType::U32)?.with_rank(x.rank())?.move_axis(-1, axis)?;
            positions.equal(x.index_of(Extreme::Largest, axis, false)?)
        })
    })
}

fn top_k(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let axis = node.attr_or("axis", -1)?;
    let fixed = node.optional_attr::<i64>("k")?;
    let given = node.optional_ints(1)?;
    let extreme = if node.attr_or("largest", true)? { Extreme::Largest } else { Extreme::Smallest };
    node.ignore_attr("sorted");
    node.wants_output(1);
    node.computes(move |frame| {
        let counts = fixed.iter().chain(frame.get(given).into_iter().flatten());
        let &count = counts.exactly_one().ok().context("K must have one element")?;
        let (values, indices) = frame[x].top(extreme, count, axis)?;
        Ok(vec![values, indices])
    })
}
