//! The operators that rewrites emit. A rewrite sees no shapes, so each of these takes MLX's fused
//! call where the shapes allow, and otherwise computes the formula that it replaced.

use super::activation::SoftmaxAxes;
use super::arithmetic::unary;
use super::norm::layer_norm;
use super::prelude::*;
use crate::mlx::{Mask, formula, fused};

pub const DOMAIN: &str = "ort_mlx";

pub const OPERATORS: &[Operator] = &[
    op("Normalize", 1.., normalize).domain(DOMAIN),
    op("Linear", 1.., linear).domain(DOMAIN),
    op("Attend", 1.., attend).domain(DOMAIN),
    op("GatedSilu", 1.., gated_silu).domain(DOMAIN),
    op("FiniteMask", 1.., |node| unary(node, FLOAT, finite_mask)).domain(DOMAIN),
];

fn normalize(node: &mut Binder) -> Bound {
    let (x, gain, bias) =
        (node.tensor(0, FLOAT)?, node.optional_tensor(1, FLOAT)?, node.optional_tensor(2, FLOAT)?);
    let (axes, epsilon): (Vec<i64>, _) = (node.attr("axes")?, node.attr("epsilon")?);
    node.computes(move |frame| layer_norm(&frame[x], &axes, frame.get(gain), frame.get(bias), epsilon))
}

fn linear(node: &mut Binder) -> Bound {
    let (x, weights, bias) = (node.tensor(0, FLOAT)?, node.tensor(1, FLOAT)?, node.tensor(2, FLOAT)?);
    node.computes(move |frame| frame[x].matmul_add(&frame[weights], &frame[bias], 1.0, 1.0))
}

/// SwiGLU, but with operands that broadcast.
fn gated_silu(node: &mut Binder) -> Bound {
    let (gate, value) = (node.tensor(0, FLOAT)?, node.tensor(1, FLOAT)?);
    node.computes(move |frame| {
        let (gate, value) = (&frame[gate], &frame[value]);
        formula!(|gate, value| gate.sigmoid()?.mul(gate)?.mul(value))
    })
}

/// `softmax(queries @ transposed_keys * scale + mask) @ values`. Its version is the Softmax's.
fn attend(node: &mut Binder) -> Bound {
    let (queries, transposed_keys, values) =
        (node.tensor(0, FLOAT)?, node.tensor(1, FLOAT)?, node.tensor(2, FLOAT)?);
    let (mask, scale, axes) = (node.optional_tensor(3, FLOAT)?, node.attr("scale")?, SoftmaxAxes::new(node)?);
    node.computes(move |frame| {
        let (q, k, v, mask) = (&frame[queries], &frame[transposed_keys], &frame[values], frame.get(mask));
        let rank = q.rank();
        let alike =
            |x: &Array| x.rank() == rank && x.size() > 0 && x.shape()[..rank - 2] == q.shape()[..rank - 2];
        if (2..=4).contains(&rank)
            && [q, k, v].into_iter().all(alike)
            && q.dtype() != DType::F64
            && q.axis(axes.axis)? == rank - 1
        {
            let scores = [&q.shape()[..rank - 1], &[k.dim(-1)?]].concat();
            if mask
                .is_none_or(|mask| shape::broadcast(&scores, mask.shape()).is_ok_and(|dims| *dims == *scores))
            {
                let keys = k.matrix_transpose()?.with_rank(4)?;
                let y = q.with_rank(4)?.attend(
                    &keys,
                    &v.with_rank(4)?,
                    scale,
                    mask.map_or(Mask::None, Mask::Array),
                )?;
                return y.reshape(&y.shape()[4 - rank..]);
            }
        }
        axes.apply(&q.matmul(k)?.scale(scale)?.affine(None, mask)?, Array::softmax)?.matmul(v)
    })
}

/// Exports mask with the lowest float. Metal's attention kernel multiplies the mask by log2(e), which
/// would overflow that to -inf and turn a fully masked row into NaN, so such values are halved.
pub fn finite_mask(mask: &Array) -> Result<Array> {
    fused([mask], |mask| mask[0].keep_where(&mask[0].greater(-2e38)?, mask[0].mul(0.5)?))
}
