//! ONNX Runtime's operators on 8-bit tensors, which dequantize, compute and quantize again.
//!
//! Ties round as on the CPU provider for x86, where some operators add the zero point before they round.

use super::int8_weights::BYTE;
use super::operand::Quantization;
use crate::mlx::fused;
use crate::ops::common::MICROSOFT;
use crate::ops::nn::activation::SoftmaxAxes;
use crate::ops::nn::pool::{Pool, averages, pooled};
use crate::ops::nn::window::{channels_first, channels_last, spatial_axes};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("QLinearAdd", 1.., |node| arithmetic(node, add)).domain(MICROSOFT),
    op("QLinearMul", 1.., |node| arithmetic(node, multiply)).domain(MICROSOFT),
    op("QLinearLeakyRelu", 1.., leaky_relu).domain(MICROSOFT),
    op("QLinearSigmoid", 1.., sigmoid).domain(MICROSOFT),
    op("QLinearSoftmax", 1.., softmax).domain(MICROSOFT),
    op("QLinearConcat", 1.., concat).domain(MICROSOFT),
    op("QLinearWhere", 1.., select).domain(MICROSOFT),
    op("QLinearAveragePool", 1.., average_pool).domain(MICROSOFT),
    op("QLinearGlobalAveragePool", 1.., global_average_pool).domain(MICROSOFT),
    op("QLinearReduceMean", 1.., reduce_mean).domain(MICROSOFT),
    op("NhwcMaxPool", 1.., channels_last_max_pool).domain(MICROSOFT),
];

/// The sum of this many bytes is exact in float32, whose kernels are the quicker ones.
const MOST_FLOAT_TERMS: i64 = 1 << 16;

/// Codes, whose scale and zero point are the next two inputs.
#[derive(Clone, Copy)]
struct Input {
    codes: Operand<Array>,
    quantization: Quantization,
}

impl Input {
    fn new(node: &mut Binder, index: usize) -> Result<Self> {
        let quantization = Quantization::new(node, index + 1, index + 2, node.dtype(index)?)?;
        Ok(Self { codes: node.tensor(index, BYTE)?, quantization })
    }

    /// The codes, the scale and the zero point.
    fn get(self, frame: &Frame) -> Result<[Array; 3]> {
        let [scale, zero] = self.quantization.get(frame)?;
        Ok([frame[self.codes].clone(), scale, zero])
    }
}

/// The result's scale, at `index`, and its zero point.
fn output(node: &mut Binder, index: usize) -> Result<Quantization> {
    Quantization::new(node, index, index + 1, node.output_dtype(0)?)
}

/// Inside a formula, the values that codes, a scale and a zero point stand for.
fn real(x: &[Array]) -> Result<Array> {
    x[0].cast(DType::F32)?.sub(&x[2])?.mul(&x[1])
}

/// Inside a formula, the reverse of [`real`] for a scale and a zero point.
fn quantized(values: &Array, y: &[Array]) -> Result<Array> {
    values.div(&y[0])?.round()?.add(&y[1])?.saturate(y[1].dtype())
}

fn arithmetic(node: &mut Binder, formula: fn(&[Array]) -> Result<Array>) -> Bound {
    let a = Input::new(node, 0)?;
    let b = Input::new(node, 3)?;
    let y = output(node, 6)?;
    node.computes(move |frame| {
        let [a, a_scale, a_zero] = &a.get(frame)?;
        let [b, b_scale, b_zero] = &b.get(frame)?;
        let [y_scale, y_zero] = &y.get(frame)?;
        fused([a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero], formula)
    })
}

fn add(x: &[Array]) -> Result<Array> {
    let steps = |one: &[Array]| one[0].cast(DType::F32)?.sub(&one[2])?.mul(one[1].div(&x[6])?);
    steps(&x[..3])?.add(steps(&x[3..])?)?.add(&x[7])?.round()?.saturate(x[7].dtype())
}

fn multiply(x: &[Array]) -> Result<Array> {
    let distance = |one: &[Array]| one[0].cast(DType::F32)?.sub(&one[2]);
    let factor = x[1].mul(&x[4])?.div(&x[6])?;
    distance(&x[..3])?.mul(distance(&x[3..])?)?.mul(factor)?.add(&x[7])?.round()?.saturate(x[7].dtype())
}

fn leaky_relu(node: &mut Binder) -> Bound {
    let x = Input::new(node, 0)?;
    let y = output(node, 3)?;
    let alpha = node.attr_or("alpha", 0.01f32)?;
    node.computes(move |frame| {
        let [x, x_scale, x_zero] = &x.get(frame)?;
        let [y_scale, y_zero] = &y.get(frame)?;
        fused([x, x_scale, x_zero, y_scale, y_zero, &Array::scalar(DType::F32, alpha)?], |x| {
            let values = real(x)?;
            quantized(&values.keep_where(&values.greater_equal(0)?, values.mul(&x[5])?)?, &x[3..])
        })
    })
}

fn sigmoid(node: &mut Binder) -> Bound {
    let x = Input::new(node, 0)?;
    let y = output(node, 3)?;
    node.computes(move |frame| {
        let [x, x_scale, x_zero] = &x.get(frame)?;
        let [y_scale, y_zero] = &y.get(frame)?;
        fused([x, x_scale, x_zero, y_scale, y_zero], |x| quantized(&real(x)?.sigmoid()?, &x[3..]))
    })
}

fn softmax(node: &mut Binder) -> Bound {
    let x = Input::new(node, 0)?;
    let y = output(node, 3)?;
    let opset = node.attr("opset")?;
    let axes = SoftmaxAxes::in_opset(node, opset)?;
    node.computes(move |frame| {
        let [y_scale, y_zero] = &y.get(frame)?;
        let along = |codes: &Array, axis: i64| {
            let shares = x.quantization.dequantize(frame, codes)?.softmax(axis)?;
            fused([&shares, y_scale, y_zero], |x| {
                // The CPU provider divides one into a whole number of steps.
                let steps = Array::scalar(DType::F32, 1)?.div(&x[1])?.floor()?;
                x[0].mul(steps)?.round()?.add(&x[2])?.saturate(x[2].dtype())
            })
        };
        axes.apply(&frame[x.codes], |codes, axis| {
            if shape::axis(axis, codes.rank())? == 0 {
                return along(codes, axis);
            }
            codes.map_samples(2 * size_of::<f32>(), |codes| along(codes, axis))
        })
    })
}

/// Whether two inputs are constants with the same bytes.
fn are_same(node: &Binder, a: usize, b: usize) -> Result<bool> {
    match (node.constant(a), node.constant(b)) {
        (Some(a), Some(b)) => Ok(a.load()?.bytes() == b.load()?.bytes()),
        _ => Ok(false),
    }
}

fn concat(node: &mut Binder) -> Bound {
    let count = node.input_count();
    ensure!(count >= 5 && count % 3 == 2, "its inputs are not triples of values, scale and zero point");
    let axis = node.attr("axis")?;
    let y = output(node, 0)?;
    let mut parts = Vec::new();
    for index in (2..count).step_by(3) {
        ensure!(
            node.dtype(index)? == node.output_dtype(0)?,
            "input {index} has another type than the result"
        );
        let part = Input::new(node, index)?;
        parts.push((part, are_same(node, index + 1, 0)? && are_same(node, index + 2, 1)?));
    }
    node.computes(move |frame| {
        let [y_scale, y_zero] = &y.get(frame)?;
        let rescaled = |&(part, is_ready): &(Input, bool)| {
            let [x, x_scale, x_zero] = &part.get(frame)?;
            if is_ready {
                return Ok(x.clone());
            }
            fused([x, x_scale, x_zero, y_scale, y_zero], |x| quantized(&real(x)?, &x[3..]))
        };
        let parts: Vec<_> = parts.iter().map(rescaled).try_collect()?;
        Array::concat(&parts.iter().collect_vec(), axis)
    })
}

fn select(node: &mut Binder) -> Bound {
    let condition = node.tensor(0, BOOL)?;
    let a = Input::new(node, 1)?;
    let b = Input::new(node, 4)?;
    let y = output(node, 7)?;
    node.computes(move |frame| {
        let [a, a_scale, a_zero] = &a.get(frame)?;
        let [b, b_scale, b_zero] = &b.get(frame)?;
        let [y_scale, y_zero] = &y.get(frame)?;
        fused([a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, &frame[condition]], |x| {
            quantized(&real(x)?.keep_where(&x[8], real(&x[3..])?)?, &x[6..])
        })
    })
}

/// The mean over `axes` of `codes`, which are `x` in some order of its axes.
fn mean(
    frame: &Frame,
    codes: &Array,
    [x, y]: [Quantization; 2],
    axes: &[i64],
    keep_dims: bool,
) -> Result<Array> {
    let [x_scale, x_zero] = &x.get(frame)?;
    let [y_scale, y_zero] = &y.get(frame)?;
    let terms: i64 = shape::axes(axes, codes.rank())?.iter().map(|&axis| codes.shape()[axis]).product();
    let distances = if terms <= MOST_FLOAT_TERMS {
        fused([codes, x_zero], |x| x[0].cast(DType::F32)?.sub(&x[1]))?
    } else {
        fused([codes, x_zero], |x| x[0].cast(DType::I32)?.sub(&x[1]))?
    };
    let sums = distances.reduce(Reduction::Sum, axes, keep_dims)?;
    let terms = Array::scalar(DType::F32, terms.max(1) as f64)?;
    fused([&sums, x_scale, y_scale, y_zero, &terms], |x| {
        let factor = x[1].div(x[2].mul(&x[4])?)?;
        x[0].cast(DType::F32)?.mul(factor)?.round()?.add(&x[3])?.saturate(x[3].dtype())
    })
}

fn reduce_mean(node: &mut Binder) -> Bound {
    let x = Input::new(node, 0)?;
    let y = output(node, 3)?;
    let axes: Vec<i64> = node.attr_or("axes", Vec::new())?;
    let keep_dims = node.attr_or("keepdims", true)?;
    node.computes(move |frame| {
        let codes = &frame[x.codes];
        let axes = if axes.is_empty() { (0..codes.rank() as i64).collect() } else { axes.clone() };
        mean(frame, codes, [x.quantization, y], &axes, keep_dims)
    })
}

/// Calls `f`, which takes and gives channels first, on an array that may have them last.
fn with_channels_first(x: &Array, is_last: bool, f: impl Fn(&Array) -> Result<Array>) -> Result<Array> {
    if is_last { channels_last(&f(&channels_first(x)?)?) } else { f(x) }
}

fn global_average_pool(node: &mut Binder) -> Bound {
    let x = Input::new(node, 0)?;
    let y = output(node, 3)?;
    let is_last = node.attr_or("channels_last", false)?;
    node.computes(move |frame| {
        with_channels_first(&frame[x.codes], is_last, |codes| {
            let axes = spatial_axes(codes)?;
            codes.map_samples(size_of::<f32>(), |codes| mean(frame, codes, [x.quantization, y], &axes, true))
        })
    })
}

fn average_pool(node: &mut Binder) -> Bound {
    let x = Input::new(node, 0)?;
    let y = output(node, 3)?;
    let is_last = node.attr_or("channels_last", false)?;
    let counts_padding = node.attr_or("count_include_pad", false)?;
    let pool = Pool::new(node)?;
    let area: f64 = pool.kernel.iter().map(|&size| size as f64).product();
    node.computes(move |frame| {
        let [y_scale, y_zero] = &y.get(frame)?;
        with_channels_first(&frame[x.codes], is_last, |codes| {
            let values = x.quantization.dequantize(frame, codes)?;
            let means = pool.apply(&values, 1, |values, declared, windows| {
                if counts_padding {
                    // Unlike in AveragePool, what `ceil_mode` adds to the padding counts too.
                    return Ok(vec![pooled(values, windows, Reduction::Sum)?.div(area)?]);
                }
                Ok(vec![averages(values, declared, windows, false)?])
            })?;
            fused([&means[0], y_scale, y_zero], |x| {
                x[0].div(&x[1])?.add(&x[2])?.round()?.saturate(x[2].dtype())
            })
        })
    })
}

fn channels_last_max_pool(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let pool = Pool::new(node)?;
    node.computes(move |frame| {
        with_channels_first(&frame[x], true, |x| {
            Ok(pool
                .apply(x, 1, |x, _, windows| Ok(vec![pooled(x, windows, Reduction::Max)?]))?
                .swap_remove(0))
        })
    })
}
