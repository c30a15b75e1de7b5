//! Reductions over axes, and running ones along an axis.

use super::arithmetic::{larger, smaller};
use crate::mlx::fused;
use crate::ops::prelude::*;

const WRAPS: &str =
    "Integers are exact and wrap on overflow; the CPU provider rounds them to float64 and saturates";
const NAN_WINS: &str = "Any NaN gives NaN; the CPU provider's answer depends on its position";
const THROUGH_FLOATS: &str = "On a GPU, integers are computed in float32";

pub const OPERATORS: &[Operator] = &[
    op("ReduceSum", 1.., |node| folds(node, Reduction::Sum)).limits(WRAPS),
    op("ReduceProd", 1.., |node| folds(node, Reduction::Product)).limits(WRAPS),
    op("ReduceMax", 1.., |node| folds(node, Reduction::Max)).limits(NAN_WINS),
    op("ReduceMin", 1.., |node| folds(node, Reduction::Min)).limits(NAN_WINS),
    op("ReduceMean", 1.., |node| reduces(node, |x, axes, keep| x.reduce(Reduction::Mean, axes, keep))),
    op("ReduceL1", 1.., |node| reduces(node, |x, axes, keep| x.abs()?.reduce(Reduction::Sum, axes, keep)))
        .limits(WRAPS),
    op("ReduceSumSquare", 1.., |node| reduces(node, sum_of_squares)).limits(WRAPS),
    op("ReduceL2", 1.., |node| reduces(node, |x, axes, keep| sum_of_squares(&real(x)?, axes, keep)?.sqrt()))
        .limits(THROUGH_FLOATS),
    op("ReduceLogSum", 1.., |node| {
        reduces(node, |x, axes, keep| real(x)?.widen()?.reduce(Reduction::Sum, axes, keep)?.log())
    })
    .limits(THROUGH_FLOATS),
    op("ReduceLogSumExp", 1.., |node| reduces(node, |x, axes, keep| real(x)?.log_sum_exp(axes, keep)))
        .limits(THROUGH_FLOATS),
    op("CumSum", 11.., |node| accumulates(node, Reduction::Sum)),
    op("CumProd", 26.., |node| accumulates(node, Reduction::Product)),
];

/// The axes that a node reduces.
#[derive(Clone, Copy)]
struct Axes {
    given: Option<Operand<Vec<i64>>>,
    empty_means_none: bool,
    keep: bool,
}

impl Axes {
    fn new(node: &mut Binder) -> Result<Self> {
        Ok(Self {
            given: node.ints_or_attr(1, "axes")?,
            empty_means_none: node.attr_or("noop_with_empty_axes", false)?,
            keep: node.attr_or("keepdims", true)?,
        })
    }

    /// Distinct, and not negative.
    fn of(self, frame: &Frame, rank: usize) -> Result<Shape> {
        match frame.get(self.given).filter(|axes| !axes.is_empty()) {
            // Like the CPU provider, read a scalar as a vector.
            Some(axes) if rank == 0 => shape::axes(axes, 1).map(|_| Shape::new()),
            Some(axes) => axes
                .iter()
                .map(|&axis| shape::axis(axis, rank).map(|axis| axis as i64))
                .process_results(|axes| axes.unique().collect()),
            None if self.empty_means_none => Ok(Shape::new()),
            None => Ok((0..rank as i64).collect()),
        }
    }
}

/// `f` takes the axes to reduce, and whether to keep them.
fn reduces(node: &mut Binder, f: fn(&Array, &[i64], bool) -> Result<Array>) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let axes = Axes::new(node)?;
    node.computes(move |frame| f(&frame[x], &axes.of(frame, frame[x].rank())?, axes.keep))
}

/// The reductions that shape arithmetic uses.
fn folds(node: &mut Binder, reduction: Reduction) -> Bound {
    let x = node.tensor(0, NATIVE)?;
    let axes = Axes::new(node)?;
    let lowering =
        node.computes(move |frame| frame[x].reduce(reduction, &axes.of(frame, frame[x].rank())?, axes.keep))?;
    Ok(lowering.or_on_host(move |frame| {
        let x = frame.host(x);
        fold_on_host(x, reduction, &axes.of(frame, x.shape().len()).ok()?, axes.keep)
    }))
}

fn fold_on_host(x: &Tensor, reduction: Reduction, axes: &[i64], keep: bool) -> Option<Tensor> {
    let combine = |a: Number, b: Number| match (reduction, a, b) {
        (Reduction::Max, ..) => larger(a, b),
        (Reduction::Min, ..) => smaller(a, b),
        (Reduction::Product, Number::Int(a), Number::Int(b)) => Number::Int(a.wrapping_mul(b)),
        (Reduction::Product, ..) => (a.to_f64() * b.to_f64()).into(),
        (_, Number::Int(a), Number::Int(b)) => Number::Int(a + b),
        _ => (a.to_f64() + b.to_f64()).into(),
    };
    let all = 0..x.shape().len() as i64;
    let order = all.clone().filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect_vec();
    let kept = |(axis, &dim)| if axes.contains(&axis) { keep.then_some(1) } else { Some(dim) };
    let dims: Shape = all.zip(x.shape()).filter_map(kept).collect();
    let count = shape::element_count(&dims).ok().filter(|&count| count <= Tensor::SMALL)?;
    let numbers = x.transpose(&order).ok()?.numbers().collect_vec();
    let rows = (0..count).map(|row| &numbers[row * numbers.len() / count..][..numbers.len() / count]);
    let fold = |row: &[Number]| row.iter().copied().reduce(combine).unwrap_or(reduction.identity(x.dtype()));
    Tensor::new(x.dtype(), &dims, rows.map(fold)).ok()
}

/// Integers as floats, for roots and logarithms.
fn real(x: &Array) -> Result<Array> {
    x.cast(if x.dtype().is_int() { Array::widest_float() } else { x.dtype() })
}

fn sum_of_squares(x: &Array, axes: &[i64], keep: bool) -> Result<Array> {
    fused([x], |x| x[0].widen()?.square())?.reduce(Reduction::Sum, axes, keep)
}

fn accumulates(node: &mut Binder, reduction: Reduction) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let axis = node.ints(1)?;
    let reverse = node.attr_or("reverse", false)?;
    let exclusive = node.attr_or("exclusive", false)?;
    node.computes(move |frame| {
        let &[axis] = &*frame[axis] else { bail!("axis must have one element") };
        frame[x].accumulate(reduction, axis, reverse, exclusive)
    })
}
