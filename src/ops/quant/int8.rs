//! Matrix products and convolutions of 8-bit integers.

use super::qdq::{quantize_dynamically, requantize};
use crate::mlx::{Offset, fused};
use crate::ops::nn::window::{Geometry, channels_first, channels_last};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MatMulInteger", 10.., matmul_integer),
    op("QLinearMatMul", 10.., qlinear_matmul).limits("Not float8"),
    op("ConvInteger", 10.., conv_integer),
    op("QLinearConv", 10.., qlinear_conv),
    op("DynamicQuantizeMatMul", 1.., dynamic_quantize_matmul).domain("com.microsoft"),
    op("MatMulIntegerToFloat", 1.., matmul_integer_to_float).domain("com.microsoft"),
];

const BYTE: Types = |dtype| matches!(dtype, DType::U8 | DType::I8);

/// An 8-bit operand and its zero point.
#[derive(Clone, Copy)]
struct QuantizedOperand {
    values: Operand<Array>,
    zero: Option<Operand<Array>>,
}

impl QuantizedOperand {
    fn new(node: &mut Binder, values: usize, zero: usize) -> Result<Self> {
        Ok(Self { values: node.tensor(values, BYTE)?, zero: node.optional_tensor(zero, BYTE)? })
    }

    /// As a left operand, for which a vector of zero points has one for each row.
    fn rows(self, frame: &Frame) -> Result<Offset> {
        Offset::new(&frame[self.values], frame.get(self.zero).map(per_row).transpose()?.as_ref())
    }

    fn columns(self, frame: &Frame) -> Result<Offset> {
        Offset::new(&frame[self.values], frame.get(self.zero))
    }
}

fn per_row(parameter: &Array) -> Result<Array> {
    if parameter.rank() == 1 { parameter.unsqueeze(1)?.scalar_if_single() } else { Ok(parameter.clone()) }
}

/// A scale or a bias in float32, which must not change the shape of `sums` when it is applied.
fn fitted(parameter: &Array, sums: &Array) -> Result<Array> {
    let parameter = parameter.scalar_if_single()?;
    let fits = shape::broadcast(sums.shape(), parameter.shape()).is_ok_and(|all| *all == *sums.shape());
    ensure!(fits, "the scale or bias {parameter} does not fit the product {sums}");
    parameter.cast(DType::F32)
}

fn matmul_integer(node: &mut Binder) -> Bound {
    let a = QuantizedOperand::new(node, 0, 2)?;
    let b = QuantizedOperand::new(node, 1, 3)?;
    node.computes(move |frame| a.rows(frame)?.matmul(&b.columns(frame)?))
}

/// Binds the scales and the last zero point of a QLinear operator, which apply to its int32 sums.
fn requantizer(node: &mut Binder) -> Result<impl Fn(&Frame, &Array) -> Result<Array> + use<>> {
    let a = node.tensor(1, FLOAT)?;
    let b = node.tensor(4, FLOAT)?;
    let y = node.tensor(6, FLOAT)?;
    let zero = node.tensor(7, BYTE)?;
    let to = node.dtype(7)?;
    Ok(move |frame: &Frame, sums: &Array| {
        let y = &frame[y];
        let zero = &frame[zero];
        ensure!(y.size() == 1 && zero.size() == 1, "the result has more than one scale or zero point");
        let scales = [&fitted(&per_row(&frame[a])?, sums)?, &fitted(&frame[b], sums)?, &fitted(y, sums)?];
        let factor = fused(scales, |x| x[0].mul(&x[1])?.div(&x[2]))?;
        requantize(sums, &factor, Some(&zero.reshape(&[])?), to)
    })
}

fn qlinear_matmul(node: &mut Binder) -> Bound {
    let a = QuantizedOperand::new(node, 0, 2)?;
    let b = QuantizedOperand::new(node, 3, 5)?;
    let finish = requantizer(node)?;
    node.computes(move |frame| finish(frame, &a.rows(frame)?.matmul(&b.columns(frame)?)?))
}

/// Binds a convolution whose int32 sums are channels-last.
fn convolver(
    node: &mut Binder,
    x: QuantizedOperand,
    weights: QuantizedOperand,
) -> Result<impl Fn(&Frame) -> Result<Array> + use<>> {
    let kernels = node.prepared(weights.values, "channels last", channels_last);
    let geometry = Geometry::new(node)?;
    let groups = node.attr_or("group", 1)?;
    Ok(move |frame: &Frame| {
        let input = &frame[x.values];
        let kernels = &frame[kernels];
        let windows = geometry.windows(input, &kernels.shape()[1..kernels.rank() - 1])?;
        let per_output = |zero: &Array| zero.reshape(&[vec![-1], vec![1; kernels.rank() - 1]].concat());
        let kernels = Offset::new(kernels, frame.get(weights.zero).map(per_output).transpose()?.as_ref())?;
        Offset::new(&channels_last(input)?, frame.get(x.zero))?.conv(&kernels, &windows, groups)
    })
}

fn conv_integer(node: &mut Binder) -> Bound {
    let x = QuantizedOperand::new(node, 0, 2)?;
    let weights = QuantizedOperand::new(node, 1, 3)?;
    let convolve = convolver(node, x, weights)?;
    node.computes(move |frame| channels_first(&convolve(frame)?))
}

fn qlinear_conv(node: &mut Binder) -> Bound {
    let x = QuantizedOperand::new(node, 0, 2)?;
    let weights = QuantizedOperand::new(node, 3, 5)?;
    let convolve = convolver(node, x, weights)?;
    let finish = requantizer(node)?;
    let bias = node.optional_tensor(8, |dtype| dtype == DType::I32)?;
    node.computes(move |frame| {
        let sums = convolve(frame)?;
        let bias = frame.get(bias);
        let outputs = sums.dim(-1)?;
        ensure!(bias.is_none_or(|bias| bias.shape() == [outputs]), "the bias is not one value per output");
        channels_first(&finish(frame, &sums.affine(None, bias)?)?)
    })
}

fn to_float(sums: &Array, [a_scale, b_scale]: [&Array; 2], bias: Option<&Array>) -> Result<Array> {
    let factor = fitted(a_scale, sums)?.mul(fitted(b_scale, sums)?)?;
    match bias {
        Some(bias) => fused([sums, &factor, &fitted(bias, sums)?], |x| x[0].mul(&x[1])?.add(&x[2])),
        None => fused([sums, &factor], |x| x[0].mul(&x[1])),
    }
}

fn dynamic_quantize_matmul(node: &mut Binder) -> Bound {
    let a = node.tensor(0, FLOAT)?;
    let b = QuantizedOperand::new(node, 1, 3)?;
    let b_scale = node.tensor(2, FLOAT)?;
    let bias = node.optional_tensor(4, FLOAT)?;
    node.computes(move |frame| {
        let [values, a_scale, zero] = quantize_dynamically(&frame[a])?;
        let sums = Offset::new(&values, Some(&zero))?.matmul(&b.columns(frame)?)?;
        to_float(&sums, [&a_scale, &frame[b_scale]], frame.get(bias))
    })
}

fn matmul_integer_to_float(node: &mut Binder) -> Bound {
    let a = QuantizedOperand::new(node, 0, 4)?;
    let b = QuantizedOperand::new(node, 1, 5)?;
    let a_scale = node.tensor(2, FLOAT)?;
    let b_scale = node.tensor(3, FLOAT)?;
    let bias = node.optional_tensor(6, FLOAT)?;
    node.computes(move |frame| {
        let sums = a.rows(frame)?.matmul(&b.columns(frame)?)?;
        to_float(&sums, [&frame[a_scale], &frame[b_scale]], frame.get(bias))
    })
}
