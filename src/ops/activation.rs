//! Activation functions.

use std::f64::consts::FRAC_2_PI;

use super::arithmetic::unary;
use super::prelude::*;
use crate::mlx::fused;

pub const OPERATORS: &[Operator] = &[
    op("Relu", 6.., |node| unary(node, NUMERIC, |x| x.maximum(0))),
    op("Sigmoid", 6.., |node| unary(node, FLOAT, Array::sigmoid)),
    op("LeakyRelu", 6.., |node| {
        let alpha = node.attr_or("alpha", 0.01f32)?;
        unary(node, FLOAT, move |x| {
            fused([x, &Array::scalar(x.dtype(), alpha)?], |x| {
                x[0].mul(&x[1])?.keep_where(&x[0].less(0)?, &x[0])
            })
        })
    }),
    op("Gelu", 20.., gelu),
    op("Softmax", 1.., |node| {
        let (x, axes) = (node.tensor(0, FLOAT)?, SoftmaxAxes::new(node)?);
        node.computes(move |frame| axes.apply(&frame[x], Array::softmax))
    }),
];

fn gelu(node: &mut Binder) -> Bound {
    let approximate = node.choice("approximate", &[("none", false), ("tanh", true)])?;
    unary(node, FLOAT, if approximate { tanh_gelu } else { Array::gelu })
}

pub fn tanh_gelu(x: &Array) -> Result<Array> {
    fused([x], |x| {
        let inner = x[0].square()?.mul(0.044715)?.add(1)?.mul(&x[0])?.mul(FRAC_2_PI.sqrt())?;
        inner.tanh()?.add(1)?.mul(0.5)?.mul(&x[0])
    })
}

/// What Softmax and its kin normalize over: `axis`, and before opset 13 all later axes with it.
#[derive(Clone, Copy)]
pub struct SoftmaxAxes {
    pub axis: i64,
    flattens: bool,
}

impl SoftmaxAxes {
    pub fn new(node: &mut Binder) -> Result<Self> {
        let flattens = node.version() < 13;
        Ok(Self { axis: node.attr_or("axis", if flattens { 1 } else { -1 })?, flattens })
    }

    pub fn apply(self, x: &Array, f: impl Fn(&Array, i64) -> Result<Array>) -> Result<Array> {
        if self.flattens { f(&x.flatten_from(self.axis)?, -1)?.reshape(x.shape()) } else { f(x, self.axis) }
    }
}
