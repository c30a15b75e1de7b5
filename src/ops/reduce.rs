//! Reductions over axes.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[op("ReduceMean", 1.., |node| {
    reduces(node, NUMERIC, |x, axes, keep| x.reduce(Reduction::Mean, axes, keep))
})];

/// `f` takes the axes to reduce, and whether to keep them.
fn reduces(node: &mut Binder, types: Types, f: fn(&Array, &[i64], bool) -> Result<Array>) -> Bound {
    let (x, axes) = (node.tensor(0, types)?, node.ints_or_attr(1, "axes")?);
    let (keep, empty_means_none) =
        (node.attr_or("keepdims", true)?, node.attr_or("noop_with_empty_axes", false)?);
    node.computes(move |frame| {
        let x = &frame[x];
        let axes: Shape = match frame.get(axes).filter(|axes| !axes.is_empty()) {
            Some(axes) => axes
                .iter()
                .map(|&axis| x.axis(axis).map(|axis| axis as i64))
                .process_results(|axes| axes.unique().collect())?,
            None if empty_means_none => Shape::new(),
            None => (0..x.rank() as i64).collect(),
        };
        f(x, &axes, keep)
    })
}
