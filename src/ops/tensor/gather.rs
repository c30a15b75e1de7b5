//! Reading elements by index.

use crate::mlx::IndexTuples;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Gather", 1.., gather),
    op("GatherElements", 11.., gather_elements),
    op("GatherND", 11.., gather_nd),
];

fn gather(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let axis = node.attr_or("axis", 0)?;
    let indices = node.tensor(1, INDEX)?;
    let lowering = if node.constant(1).is_some_and(|indices| indices.size() == 1) {
        // One known index, such as a class token's, needs no kernel.
        let known = node.ints(1)?;
        node.views(data, move |frame| {
            let x = &frame[data];
            let index = frame[known][0];
            let at = x.axis(axis)?;
            let dim = x.dim(axis)?;
            ensure!((-dim..dim).contains(&index), "index {index} is outside [{}, {}]", -dim, dim - 1);
            let dims = [&x.shape()[..at], frame[indices].shape(), &x.shape()[at + 1..]].concat();
            x.slice_axis(axis, Span::new(index.rem_euclid(dim), 1))?.reshape(&dims)
        })?
    } else {
        node.computes(move |frame| frame[data].take(&frame[indices], axis))?
    };
    Ok(lowering.or_on_host(move |frame| frame.host(data).take(frame.host(indices), axis).ok()))
}

fn gather_elements(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let indices = node.tensor(1, INDEX)?;
    let axis = node.attr_or("axis", 0)?;
    node.computes(move |frame| {
        let data = &frame[data];
        let indices = &frame[indices];
        // Nothing broadcasts: where the indices are smaller, they see only the start of the data.
        let along = indices.fit_along(data.shape(), axis)?;
        let mut seen = Span::whole(indices.shape());
        seen[along].len = data.shape()[along];
        data.slice(&seen)?.take_along(indices, axis)
    })
}

fn gather_nd(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let tuples = node.tensor(1, INDEX)?;
    let batch = usize::try_from(node.attr_or("batch_dims", 0i64)?).context("batch_dims is negative")?;
    node.computes(move |frame| {
        frame[data].gather(&IndexTuples::of_tuples(&frame[tuples], frame[data].shape(), batch)?)
    })
}
