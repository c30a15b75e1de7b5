//! Activation functions.

use std::f64::consts::FRAC_2_PI;

use crate::mlx::formula;
use crate::ops::common::unary;
use crate::ops::prelude::*;

const CONTRIB: &str = "com.microsoft";

pub const OPERATORS: &[Operator] = &[
    op("Relu", 6.., |node| unary(node, NUMERIC, |x| x.maximum(0))),
    op("LeakyRelu", 6.., |node| with_alpha(node, 0.01, Array::leaky_relu)),
    op("PRelu", 7.., prelu),
    op("ThresholdedRelu", 10.., |node| with_alpha(node, 1.0, thresholded_relu)),
    op("Shrink", 9.., shrink),
    op("Elu", 6.., |node| with_alpha(node, 1.0, |x, alpha| formula!(|x, alpha| elu(x, alpha)))),
    op("Selu", 6.., selu),
    op("Celu", 12.., |node| with_alpha(node, 1.0, celu)),
    op("Sigmoid", 6.., |node| unary(node, FLOAT, Array::sigmoid)),
    op("HardSigmoid", 6.., hard_sigmoid),
    op("Swish", 24.., |node| with_alpha(node, 1.0, swish)),
    op("HardSwish", 14.., |node| {
        unary(node, FLOAT, |x| formula!(|x| x.div(6)?.add(0.5)?.maximum(0)?.minimum(1)?.mul(x)))
    }),
    op("SwiGLU", 28.., swiglu),
    op("Softsign", 1.., |node| unary(node, FLOAT, softsign)),
    op("Softplus", 1.., |node| unary(node, FLOAT, |x| formula!(|x| softplus(x)))),
    op("Mish", 18.., |node| unary(node, FLOAT, |x| formula!(|x| softplus(x)?.tanh()?.mul(x)))),
    op("Gelu", 20.., gelu),
    op("Softmax", 1.., |node| normalizes(node, Array::softmax)),
    op("LogSoftmax", 1.., |node| normalizes(node, Array::log_softmax)),
    op("Gelu", 1.., |node| unary(node, FLOAT, Array::gelu)).domain(CONTRIB),
    op("QuickGelu", 1.., |node| with_alpha(node, 1.702, swish)).domain(CONTRIB),
    op("BiasGelu", 1.., |node| biased(node, |x, bias| formula!(|x, bias| x.add(bias)?.gelu())))
        .domain(CONTRIB),
    op("FastGelu", 1.., fast_gelu).domain(CONTRIB),
    op("BiasSplitGelu", 1.., |node| biased(node, split_gelu)).domain(CONTRIB),
    op("BiasAdd", 1.., bias_add).domain(CONTRIB),
];

fn with_alpha(node: &mut Binder, default: f32, f: fn(&Array, f32) -> Result<Array>) -> Bound {
    let alpha = node.attr_or("alpha", default)?;
    unary(node, FLOAT, move |x| f(x, alpha))
}

pub fn thresholded_relu(x: &Array, alpha: f32) -> Result<Array> {
    formula!(|x, alpha| x.keep_where(&x.greater(alpha)?, 0))
}

fn prelu(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let slope = node.tensor(1, NUMERIC)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let slope = &frame[slope];
        formula!(|x, slope| x.keep_where(&x.greater(0)?, x.mul(slope)?))
    })
}

/// Integers go through float32, as on the CPU provider.
fn shrink(node: &mut Binder) -> Bound {
    let threshold = node.attr_or("lambd", 0.5f32)?;
    let bias = node.attr_or("bias", 0f32)?;
    unary(node, NUMERIC, move |x| {
        formula!(|x, threshold, bias| {
            let above = x.sub(bias)?.keep_where(&x.greater(threshold)?, 0)?;
            x.add(bias)?.keep_where(&x.less(threshold.neg()?)?, above)
        })
    })
}

pub fn elu(x: &Array, alpha: &Array) -> Result<Array> {
    x.keep_where(&x.greater(0)?, x.expm1()?.mul(alpha)?)
}

pub fn scaled_elu(x: &Array, alpha: f32, gamma: f32) -> Result<Array> {
    formula!(|x, alpha, gamma| elu(x, alpha)?.mul(gamma))
}

fn selu(node: &mut Binder) -> Bound {
    let alpha = node.attr_or("alpha", 1.673_263_2_f32)?;
    let gamma = node.attr_or("gamma", 1.050_701_f32)?;
    unary(node, FLOAT, move |x| scaled_elu(x, alpha, gamma))
}

pub fn celu(x: &Array, alpha: f32) -> Result<Array> {
    formula!(|x, alpha| x.keep_where(&x.greater(0)?, x.div(alpha)?.expm1()?.mul(alpha)?))
}

fn hard_sigmoid(node: &mut Binder) -> Bound {
    let alpha = node.attr_or("alpha", 0.2f32)?;
    let beta = node.attr_or("beta", 0.5f32)?;
    unary(node, FLOAT, move |x| clipped_line(x, alpha, beta))
}

pub fn clipped_line(x: &Array, alpha: f32, beta: f32) -> Result<Array> {
    formula!(|x, alpha, beta| x.mul(alpha)?.add(beta)?.maximum(0)?.minimum(1))
}

pub fn swish(x: &Array, alpha: f32) -> Result<Array> {
    formula!(|x, alpha| x.mul(alpha)?.sigmoid()?.mul(x))
}

fn swiglu(node: &mut Binder) -> Bound {
    let gate = node.tensor(0, FLOAT)?;
    let value = node.tensor(1, FLOAT)?;
    let alpha = node.attr_or("alpha", 1f32)?;
    node.computes(move |frame| {
        let gate = &frame[gate];
        let value = &frame[value];
        ensure!(gate.shape() == value.shape(), "{gate} and {value} differ in shape");
        formula!(|gate, value, alpha| gate.mul(alpha)?.sigmoid()?.mul(gate)?.mul(value))
    })
}

pub fn softsign(x: &Array) -> Result<Array> {
    formula!(|x| x.div(x.abs()?.add(1)?))
}

pub fn softplus(x: &Array) -> Result<Array> {
    x.abs()?.neg()?.exp()?.log1p()?.add(x.maximum(0)?)
}

fn gelu(node: &mut Binder) -> Bound {
    let approximate = node.choice("approximate", &[("none", false), ("tanh", true)])?;
    unary(node, FLOAT, if approximate { tanh_gelu } else { Array::gelu })
}

pub fn tanh_gelu(x: &Array) -> Result<Array> {
    formula!(|x| {
        let inner = x.square()?.mul(0.044715)?.add(1)?.mul(x)?.mul(FRAC_2_PI.sqrt())?;
        inner.tanh()?.add(1)?.mul(0.5)?.mul(x)
    })
}

fn fast_gelu(node: &mut Binder) -> Bound {
    if !node.has(1) {
        return unary(node, FLOAT, tanh_gelu);
    }
    biased(node, |x, bias| formula!(|x, bias| tanh_gelu(&x.add(bias)?)))
}

/// The second half of the last axis gates the first.
fn split_gelu(x: &Array, bias: &Array) -> Result<Array> {
    let size = x.dim(-1)? / 2;
    ensure!(size * 2 == x.dim(-1)?, "the last axis of {x} is odd");
    let half = |whole: &Array, start| whole.slice_axis(-1, Span::new(start, size));
    let value = &half(x, 0)?;
    let value_bias = half(bias, 0)?;
    let gate = half(x, size)?;
    let gate_bias = half(bias, size)?;
    formula!(|value, value_bias, gate, gate_bias| gate.add(gate_bias)?.gelu()?.mul(value.add(value_bias)?))
}

fn bias_add(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let bias = node.tensor(1, FLOAT)?;
    let skip = node.tensor(2, FLOAT)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let bias = &frame[bias];
        let skip = &frame[skip];
        check_bias(x, bias)?;
        ensure!(x.shape() == skip.shape(), "{x} and {skip} differ in shape");
        formula!(|x, bias, skip| x.add(bias)?.add(skip))
    })
}

fn biased(node: &mut Binder, f: fn(&Array, &Array) -> Result<Array>) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let bias = node.tensor(1, FLOAT)?;
    node.computes(move |frame| check_bias(&frame[x], &frame[bias]).and_then(|()| f(&frame[x], &frame[bias])))
}

fn check_bias(x: &Array, bias: &Array) -> Result<()> {
    ensure!(bias.shape() == [x.dim(-1)?], "the bias {bias} does not fit the last axis of {x}");
    Ok(())
}

fn normalizes(node: &mut Binder, f: fn(&Array, i64) -> Result<Array>) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let axes = SoftmaxAxes::new(node)?;
    node.computes(move |frame| axes.apply(&frame[x], f))
}

/// What Softmax and its kin normalize over: `axis`, and before opset 13 all later axes with it.
#[derive(Clone, Copy)]
pub struct SoftmaxAxes {
    pub axis: i64,
    flattens: bool,
}

impl SoftmaxAxes {
    pub fn new(node: &mut Binder) -> Result<Self> {
        Self::in_opset(node, node.version().into())
    }

    pub fn in_opset(node: &mut Binder, opset: i64) -> Result<Self> {
        let flattens = opset < 13;
        Ok(Self { axis: node.attr_or("axis", if flattens { 1 } else { -1 })?, flattens })
    }

    pub fn apply(self, x: &Array, f: impl Fn(&Array, i64) -> Result<Array>) -> Result<Array> {
        if self.flattens { f(&x.flatten_from(self.axis)?, -1)?.reshape(x.shape()) } else { f(x, self.axis) }
    }
}
