//! Root-mean-square normalization, and the normalizations that first add a residual.

use crate::mlx::fused;
use crate::ops::common::MICROSOFT;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("RMSNormalization", 23.., rms_normalization),
    op("SimplifiedLayerNormalization", 1.., rms_normalization),
    op("SkipLayerNormalization", 1.., |node| skip_normalization(node, true)).domain(MICROSOFT),
    op("SkipSimplifiedLayerNormalization", 1.., |node| skip_normalization(node, false)).domain(MICROSOFT),
];

fn inverse_root_mean_square(x: &Array, axes: &[i64], epsilon: f32) -> Result<Array> {
    x.widen()?.square()?.reduce(Reduction::Mean, axes, true)?.add(epsilon)?.rsqrt()
}

fn rms_normalization(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let gain = node.tensor(1, FLOAT)?;
    let axis = node.attr_or("axis", -1)?;
    let epsilon = node.attr_or("epsilon", 1e-5)?;
    // Statistics are always computed in at least float32.
    node.ignore_attr("stash_type");
    let wants_statistics = node.wants_output(1);
    node.computes(move |frame| {
        let x = &frame[x];
        let gain = &frame[gain];
        let first = x.axis(axis)?;
        let rows = x.flatten_from(axis)?;
        let y = if gain.shape() == &x.shape()[first..] {
            rows.rms_norm(Some(&gain.flatten_from(0)?), epsilon)?.reshape(x.shape())?
        } else {
            rows.rms_norm(None, epsilon)?.reshape(x.shape())?.mul(gain)?
        };
        ensure!(y.shape() == x.shape(), "the scale {gain} does not broadcast to {x}");
        let mut results = vec![y];
        if wants_statistics {
            results.push(inverse_root_mean_square(
                x,
                &(first as i64..x.rank() as i64).collect_vec(),
                epsilon,
            )?);
        }
        Ok(results)
    })
}

fn skip_normalization(node: &mut Binder, centered: bool) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let skip = node.tensor(1, FLOAT)?;
    let gain = node.tensor(2, FLOAT)?;
    let shift = if centered { node.optional_tensor(3, FLOAT)? } else { None };
    let bias = node.optional_tensor(if centered { 4 } else { 3 }, FLOAT)?;
    let epsilon = node.attr_or("epsilon", 1e-12)?;
    let wants_statistics = node.wants_output(1) | node.wants_output(2);
    node.wants_output(3);
    node.computes(move |frame| {
        let x = &frame[x];
        let skip = &frame[skip];
        let gain = &frame[gain];
        let shift = frame.get(shift);
        let bias = frame.get(bias);
        for vector in [Some(gain), shift, bias].into_iter().flatten() {
            ensure!(vector.shape() == [x.dim(-1)?], "{vector} does not match the last axis of {x}");
        }
        let sum = match bias {
            Some(bias) => fused([x, skip, bias], |terms| terms[0].add(&terms[1])?.add(&terms[2])),
            None => x.add(skip),
        }?;
        ensure!(sum.shape() == x.shape(), "the skip {skip} does not broadcast to {x}");
        let y = if centered {
            sum.layer_norm(Some(gain), shift, epsilon)
        } else {
            sum.rms_norm(Some(gain), epsilon)
        }?;
        if !wants_statistics {
            // Nothing reads the two in the middle.
            return Ok(vec![y, sum.clone(), sum.clone(), sum]);
        }
        let wide = sum.widen()?;
        let mean = wide.reduce(Reduction::Mean, &[-1], true)?;
        let mean = if centered { mean } else { Array::full(mean.shape(), mean.dtype(), 0)? };
        let inverse = inverse_root_mean_square(&wide.sub(&mean)?, &[-1], epsilon)?;
        Ok(vec![y, mean, inverse, sum])
    })
}
