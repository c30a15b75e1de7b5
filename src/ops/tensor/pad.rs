//! Growing and cropping the edges of a tensor.

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[op("Pad", 2.., pad), op("CenterCropPad", 18.., center_crop_pad)];

/// Where an index outside an axis of some size reads from.
type Fold = fn(i64, i64) -> i64;

const MODES: &[(&str, Option<Fold>)] = &[
    ("constant", None),
    ("edge", Some(|at, dim| at.clamp(0, dim - 1))),
    ("wrap", Some(i64::rem_euclid)),
    ("reflect", Some(|at, dim| dim - 1 - (at.rem_euclid((2 * dim - 2).max(1)) - (dim - 1)).abs())),
];

/// The axes listed, or all of them.
pub fn listed_axes(axes: Option<&Vec<i64>>, rank: usize) -> Result<Vec<usize>> {
    Ok(match axes {
        Some(axes) => shape::axes(axes, rank)?.to_vec(),
        None => (0..rank).collect(),
    })
}

/// Removes the negative widths from `x`, and returns what is left to add.
fn crop(x: &Array, widths: &[(i64, i64)]) -> Result<(Array, Vec<(i64, i64)>)> {
    let mut kept = Vec::new();
    let mut added = Vec::new();
    for (&dim, &(before, after)) in x.shape().iter().zip(widths) {
        let len = i128::from(dim) + i128::from(before) + i128::from(after);
        ensure!((0..=i32::MAX.into()).contains(&len), "the pads {before} and {after} make an axis of {len}");
        let start = before.saturating_neg().clamp(0, dim);
        let span = Span::new(start, dim.saturating_add(after).clamp(start, dim) - start);
        added.push(if span.len == 0 { (len as i64, 0) } else { (before.max(0), after.max(0)) });
        kept.push(span);
    }
    Ok((x.slice(&kept)?, added))
}

fn extend(x: Array, axis: usize, (before, after): (i64, i64), fold: Fold) -> Result<Array> {
    let dim = x.shape()[axis];
    ensure!(dim > 0 || before + after == 0, "axis {axis} is empty, so only a constant can pad it");
    x.extend_axis(axis, (before, after), |at| fold(at, dim))
}

fn pad(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let fold = node.choice("mode", MODES)?;
    let pads = node.ints_or_attr(1, "pads")?.context("it has no pads")?;
    let axes = node.optional_ints(3)?;
    let default = node.attr_or("value", 0f32)?;
    let value = node.optional_tensor(2, ANY)?;
    node.computes(move |frame| {
        let x = &frame[data];
        let pads = &frame[pads];
        let axes = listed_axes(frame.get(axes), x.rank())?;
        ensure!(pads.len() == 2 * axes.len(), "{} pads do not fit {} axes", pads.len(), axes.len());
        let mut widths = vec![(0, 0); x.rank()];
        for (index, &axis) in axes.iter().enumerate() {
            widths[axis] = (pads[index], pads[axes.len() + index]);
        }
        let (x, widths) = crop(x, &widths)?;
        match (fold, frame.get(value)) {
            (None, Some(value)) if value.size() > 0 => x.pad(&widths, value),
            (None, _) => x.pad(&widths, default),
            (Some(fold), _) => axes.iter().try_fold(x, |x, &axis| extend(x, axis, widths[axis], fold)),
        }
    })
}

fn center_crop_pad(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let sizes = node.ints(1)?;
    let axes = node.optional_attr("axes")?;
    node.computes(move |frame| {
        let x = &frame[data];
        let sizes = &frame[sizes];
        let axes = listed_axes(axes.as_ref(), x.rank())?;
        let fits = sizes.len() == axes.len() && sizes.iter().all(|&size| size >= 0);
        ensure!(fits, "the shape {sizes:?} does not fit {} axes", axes.len());
        let mut widths = vec![(0, 0); x.rank()];
        for (&axis, size) in axes.iter().zip(sizes) {
            let growth = size - x.shape()[axis];
            widths[axis] = (growth / 2, growth - growth / 2);
        }
        let (x, widths) = crop(x, &widths)?;
        x.pad(&widths, 0)
    })
}
