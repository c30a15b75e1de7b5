//! The operators that rewrites emit. A rewrite sees no shapes, so each of these takes MLX's fused
//! call where the shapes allow, and otherwise computes the formula that it replaced.

use super::attention::attend;
use super::rotary::{rope, rotate_half};
use super::sizes::sizes;
use crate::ops::common::{REWRITTEN, unary};
use crate::ops::nn::norm::layer_norm;
use crate::ops::panels::Weights;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Normalize", 1.., normalize).domain(REWRITTEN),
    op("Linear", 1.., linear).domain(REWRITTEN),
    op("Attend", 1.., attend).domain(REWRITTEN),
    op("GatedSilu", 1.., gated_silu).domain(REWRITTEN),
    op("RotateHalf", 1.., rotate_half).domain(REWRITTEN),
    op("Rope", 1.., rope).domain(REWRITTEN),
    op("Sizes", 1.., sizes).domain(REWRITTEN),
    op("FiniteMask", 1.., |node| unary(node, FLOAT, Array::finite_mask)).domain(REWRITTEN),
];

fn normalize(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let gain = node.optional_tensor(1, FLOAT)?;
    let bias = node.optional_tensor(2, FLOAT)?;
    let axes: Vec<i64> = node.attr("axes")?;
    let epsilon = node.attr("epsilon")?;
    let centered = node.attr("centered")?;
    node.computes(move |frame| {
        let x = &frame[x];
        let gain = frame.get(gain);
        let bias = frame.get(bias);
        if centered {
            layer_norm(x, &axes, gain, bias, epsilon)
        } else {
            rms_norm(x, &axes, gain, epsilon)?.affine(None, bias)
        }
    })
}

fn rms_norm(x: &Array, axes: &[i64], gain: Option<&Array>, epsilon: f32) -> Result<Array> {
    if !matches!(axes, &[axis] if x.axis(axis)? + 1 == x.rank()) {
        let mean_square = x.widen()?.square()?.reduce(Reduction::Mean, axes, true)?;
        return x.div(mean_square.add(epsilon)?.sqrt()?)?.cast(x.dtype())?.affine(gain, None);
    }
    match gain {
        Some(gain) if gain.shape() != [x.dim(-1)?] => x.rms_norm(None, epsilon)?.mul(gain),
        _ => x.rms_norm(gain, epsilon),
    }
}

fn linear(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let weights = Weights::matrix(node, 1, FLOAT, false)?;
    let bias = node.tensor(2, FLOAT)?;
    let scale = node.attr_or("scale", 1.0)?;
    node.computes(move |frame| frame[x].matmul_add(&weights.get(frame)?, &frame[bias], scale, scale))
}

/// SwiGLU, but with operands that broadcast.
fn gated_silu(node: &mut Binder) -> Bound {
    let gate = node.tensor(0, FLOAT)?;
    let value = node.tensor(1, FLOAT)?;
    node.computes(move |frame| {
        let y = frame[gate].gated_silu(&frame[value])?;
        if y.rank() < 3 || y.size() as i64 != y.dim(-1)? {
            return Ok(y);
        }
        // One row keeps the strides of the wider row that its gate was cut from. Metal's quantized product
        // would copy it for that, and reshaping resets them.
        y.reshape(&[-1])?.reshape(y.shape())
    })
}
