//! Matrix products and convolutions of 8-bit integers.

use super::block_weights::{BlockWeights, Blocks};
use crate::mlx::{Offset, fused};
use crate::ops::common::REWRITTEN;
use crate::ops::nn::window::{Geometry, channels_first, channels_last};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MatMulInteger", 10.., matmul_integer),
    op("QLinearMatMul", 10.., qlinear_matmul).limits("Not float8"),
    op("ConvInteger", 10.., conv_integer),
    op("QLinearConv", 10.., qlinear_conv),
    op("DynamicQuantizeMatMul", 1.., dynamic_quantize_matmul).domain("com.microsoft"),
    op("MatMulIntegerToFloat", 1.., matmul_integer_to_float).domain("com.microsoft"),
    op("Int8MatMul", 1.., int8_matmul).domain(REWRITTEN),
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
        sums.requantize(&factor, Some(&zero.reshape(&[])?), to)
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
        let [values, a_scale, zero] = frame[a].quantize_dynamically()?;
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

/// Binds a constant matrix of 8-bit weights, with a scale and a zero point for all or for each column, in
/// the form that MLX multiplies without expanding it. Also returns its dimensions.
fn unexpanded(node: &mut Binder, [values, scale, zero]: [usize; 3]) -> Result<(BlockWeights, [i64; 2])> {
    let dims_of = |index| node.constant(index).map(|constant| constant.shape.to_vec());
    let Some(&[depth @ (1..), width @ (1..)]) = dims_of(values).as_deref() else {
        bail!("the weights are not a constant matrix")
    };
    let fits =
        |index| matches!(dims_of(index).as_deref(), Some([] | [1])) || dims_of(index) == Some(vec![width]);
    ensure!(fits(scale) && fits(zero), "the scale or the zero point is not a constant for each column");
    ensure!(node.dtype(values)? == node.dtype(zero)?, "the zero point has another type than the weights");
    let size = [128, 64].into_iter().find(|size| depth % size == 0).unwrap_or(32);
    let blocks = (depth + size - 1) / size;
    // MLX's codes are unsigned, so signed ones and their zero points move up by half of the range.
    let unsigned =
        |x: &Array| if x.dtype() == DType::I8 { x.bitcast(DType::U8)?.add(128) } else { Ok(x.clone()) };
    let mut by_block = |index, types| {
        let given = node.tensor(index, types)?;
        anyhow::Ok(node.prepared(given, format!("unsigned, as {width} by {blocks}"), move |x| {
            unsigned(&x.reshape(&[-1, 1])?)?.broadcast_to(&[width, blocks])
        }))
    };
    let scales = [by_block(scale, FLOAT)?, by_block(scale, FLOAT)?];
    let zero_points = Some(by_block(zero, BYTE)?);
    let codes = node.tensor(values, BYTE)?;
    let codes = node.prepared(codes, "unsigned rows", move |x| unsigned(x)?.matrix_transpose());
    Ok((BlockWeights::bind(node, Blocks { codes, scales, zero_points, bits: 8, size }), [depth, width]))
}

/// A product of dynamically quantized codes and constant weights, with both scales applied.
fn int8_matmul(node: &mut Binder) -> Bound {
    ensure!(node.output_dtype(0)? == DType::F32, "the product is not float32");
    let codes = node.tensor(0, BYTE)?;
    let scale = node.tensor(2, FLOAT)?;
    let zero = node.tensor(3, BYTE)?;
    let (weights, [depth, width]) = unexpanded(node, [1, 4, 5])?;
    node.computes(move |frame| {
        let codes = &frame[codes];
        ensure!(
            codes.rank() > 0 && codes.dim(-1)? == depth,
            "cannot multiply {codes} by {depth} rows of weights"
        );
        let dims = codes.shape_with(codes.rank() - 1, width);
        if codes.size() == 0 {
            return Array::full(&dims, DType::F32, 0);
        }
        let x =
            fused([codes, &frame[zero], &frame[scale]], |x| x[0].cast(DType::F32)?.sub(&x[1])?.mul(&x[2]))?;
        weights.apply(frame, &x.reshape(&[-1, depth])?, |weights, x| weights.apply(x))?.reshape(&dims)
    })
}
