//! Normalization layers.

use super::pool::{lp_norm, norm_order};
use crate::mlx::{Moments, formula};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("LayerNormalization", 1.., layer_normalization),
    op("LpNormalization", 1.., |node| {
        let x = node.tensor(0, FLOAT)?;
        let axis = node.attr_or("axis", -1)?;
        let p = norm_order(node)?;
        node.computes(move |frame| {
            let x = &frame[x];
            let norm = lp_norm(x, p, |powers| powers.reduce(Reduction::Sum, &[axis], true))?;
            formula!(|x, norm| x.div(norm)?.keep_where(&norm.not_equal(0)?, 0))
        })
    }),
    op("MeanVarianceNormalization", 9.., |node| {
        let x = node.tensor(0, FLOAT)?;
        let axes = node.attr_or("axes", vec![0, 2, 3])?;
        let epsilon: f32 = node.attr_or("epsilon", 1e-9)?;
        node.computes(move |frame| {
            let x = frame[x].widen()?;
            let axes = if axes.is_empty() { &(0..x.rank() as i64).collect() } else { &axes };
            let Moments { mean, variance } = x.moments(axes)?;
            x.sub(mean)?.div(variance.sqrt()?.add(epsilon)?)
        })
    }),
];

/// Normalizes over `axes`, then applies a gain and a bias that broadcast.
pub fn layer_norm(
    x: &Array,
    axes: &[i64],
    gain: Option<&Array>,
    bias: Option<&Array>,
    epsilon: f32,
) -> Result<Array> {
    if x.has_cheap_moments(axes)? {
        let Moments { mean, variance } = x.moments(axes)?;
        return formula!(|x, mean, variance, epsilon| x.sub(mean)?.mul(variance.add(epsilon)?.rsqrt()?))?
            .affine(gain, bias);
    }
    let axes = shape::axes(axes, x.rank())?;
    let others = (0..x.rank()).filter(|axis| !axes.contains(axis));
    let order: Shape = others.chain(axes.iter().copied().sorted()).map(|axis| axis as i64).collect();
    let moved = x.transpose(&order)?;
    let rows = moved.flatten_from((x.rank() - axes.len()) as i64)?;
    let undo: Shape = (0..x.rank() as i64).sorted_by_key(|&axis| order[axis as usize]).collect();
    let restore = |rows: Array| rows.reshape(moved.shape())?.transpose(&undo);

    // The fused call takes a gain and a bias with one value for each normalized element.
    let fits = |part: &Array| {
        let wanted = (0..x.rank()).map(|axis| if axes.contains(&axis) { x.shape()[axis] } else { 1 });
        let padding = std::iter::repeat_n(1, x.rank().saturating_sub(part.rank()));
        part.dtype() == x.dtype() && padding.chain(part.shape().iter().copied()).eq(wanted)
    };
    if gain.is_none_or(fits) && bias.is_none_or(fits) {
        let flat = |part: Option<&Array>| part.map(|part| part.reshape(&[-1])).transpose();
        return restore(rows.layer_norm(flat(gain)?.as_ref(), flat(bias)?.as_ref(), epsilon)?);
    }
    restore(rows.layer_norm(None, None, epsilon)?)?.affine(gain, bias)
}

fn layer_normalization(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let gain = node.tensor(1, FLOAT)?;
    let bias = node.optional_tensor(2, FLOAT)?;
    let axis = node.attr_or("axis", -1)?;
    let epsilon = node.attr_or("epsilon", 1e-5)?;
    // Statistics are always computed in at least float32.
    node.ignore_attr("stash_type");
    let wants_statistics = node.wants_output(1) | node.wants_output(2);
    node.computes(move |frame| {
        let x = &frame[x];
        let axes: Shape = (x.axis(axis)? as i64..x.rank() as i64).collect();
        let y = layer_norm(x, &axes, Some(&frame[gain]), frame.get(bias), epsilon)?;
        ensure!(y.shape() == x.shape(), "the scale and bias do not broadcast to {x}");
        let mut results = vec![y];
        if wants_statistics {
            let Moments { mean, variance } = x.moments(&axes)?;
            results.extend([mean, variance.add(epsilon)?.rsqrt()?]);
        }
        Ok(results)
    })
}
