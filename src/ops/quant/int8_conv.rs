//! Convolutions of 8-bit integers.

use super::int8_matmul::IntegerLayer;
use super::int8_panels::PackedInt8;
use super::int8_weights::{Int8Weights, Layout, WeightInputs};
use super::operand::{QuantizedOperand, Requantizer};
use crate::mlx::Offset;
use crate::ops::common::{MICROSOFT, REWRITTEN};
use crate::ops::nn::conv::biased;
use crate::ops::nn::window::{Geometry, channels_first, channels_last};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("ConvInteger", 10.., conv_integer),
    op("QLinearConv", 10.., |node| qlinear_conv(node, false)),
    op("QLinearConv", 1.., |node| {
        let is_channels_last = node.attr_or("channels_last", false)?;
        qlinear_conv(node, is_channels_last)
    })
    .domain(MICROSOFT),
    op("Int8Conv", 1.., int8_conv).domain(REWRITTEN),
];

/// Gives the channels-last sums for a channels-first input.
type Convolver = Box<dyn Fn(&Frame, &Array) -> Result<Array>>;

/// Binds a convolution whose sums are int32.
fn convolver(
    node: &mut Binder,
    zero: Option<Operand<Array>>,
    weights: QuantizedOperand,
) -> Result<Convolver> {
    let kernels = node.prepared(weights.values, "channels last", channels_last);
    let geometry = Geometry::new(node)?;
    let groups = node.attr_or("group", 1)?;
    Ok(Box::new(move |frame, input| {
        let kernels = &frame[kernels];
        let windows = geometry.windows(input, &kernels.shape()[1..kernels.rank() - 1])?;
        let per_output = |zero: &Array| zero.reshape(&[vec![-1], vec![1; kernels.rank() - 1]].concat());
        let kernels = Offset::new(kernels, frame.get(weights.zero).map(per_output).transpose()?.as_ref())?;
        Offset::new(&channels_last(input)?, frame.get(zero))?.conv(&kernels, &windows, groups)
    }))
}

/// Binds a convolution of one group as a product of its patches, whose sums are float32.
fn patch_multiplier(
    node: &mut Binder,
    zero: Option<Operand<Array>>,
    inputs: WeightInputs,
) -> Result<Convolver> {
    let weights = Int8Weights::bind(node, inputs)?;
    let dims = node.constant(inputs.values).context("the weights are not constant")?.shape.clone();
    let geometry = Geometry::new(node)?;
    Ok(Box::new(move |frame, input| {
        let windows = geometry.windows(input, &dims[2..])?;
        ensure!(input.dim(1)? == dims[1], "weights for {} channels do not fit the input {input}", dims[1]);
        let codes = Offset::new(&channels_last(input)?, frame.get(zero))?;
        codes.convolve_in_pieces(&windows, dims.iter().product::<i64>() as usize, |piece, windows| {
            weights.multiply_codes(frame, &piece.patches(windows)?, None)
        })
    }))
}

/// Binds a convolution on the integers themselves, whose sums are int32, if the device has a kernel for it.
fn integer_convolver(
    node: &mut Binder,
    zero: Option<Operand<Array>>,
    inputs: WeightInputs,
) -> Result<Option<Convolver>> {
    let groups = node.attr_or("group", 1)?;
    if !PackedInt8::takes(node, inputs, groups) {
        return Ok(None);
    }
    let weights = PackedInt8::bind(node, inputs, groups)?;
    let geometry = Geometry::new(node)?;
    Ok(Some(Box::new(move |frame, input| {
        let windows = geometry.windows(input, weights.kernel())?;
        weights.convolve(frame, &Offset::new(&channels_last(input)?, frame.get(zero))?, &windows)
    })))
}

fn conv_integer(node: &mut Binder) -> Bound {
    let x = QuantizedOperand::new(node, 0, 2)?;
    let inputs = WeightInputs { layout: Layout::Kernels, ..WeightInputs::unscaled(1, 3) };
    let convolve = if let Some(convolve) = integer_convolver(node, x.zero, inputs)? {
        convolve
    } else {
        let weights = QuantizedOperand::new(node, 1, 3)?;
        convolver(node, x.zero, weights)?
    };
    node.computes(move |frame| channels_first(&convolve(frame, &frame[x.values])?))
}

/// A convolution whose operands are both dequantized.
fn int8_conv(node: &mut Binder) -> Bound {
    let groups = node.attr_or("group", 1)?;
    let layer = IntegerLayer::bind(node, Layout::Kernels, groups)?;
    let geometry = Geometry::new(node)?;
    node.computes(move |frame| {
        let input = &frame[layer.codes.values];
        let windows = geometry.windows(input, layer.weights.kernel())?;
        let codes = Offset::new(&channels_last(input)?, frame.get(layer.codes.zero))?;
        let (y, bias) = layer.scaled(frame, &layer.weights.convolve(frame, &codes, &windows)?)?;
        biased(&y, bias)
    })
}

fn qlinear_conv(node: &mut Binder, is_channels_last: bool) -> Bound {
    let x = QuantizedOperand::new(node, 0, 2)?;
    let inputs = WeightInputs { layout: Layout::Kernels, ..WeightInputs::unscaled(3, 5) };
    let convolve: Convolver = if let Some(convolve) = integer_convolver(node, x.zero, inputs)? {
        // As floats, the bias and the rounding join the convolution's kernel.
        Box::new(move |frame, input| convolve(frame, input)?.cast(DType::F32))
    } else if node.attr_or("group", 1i64)? == 1 && inputs.dims(node).is_some() {
        patch_multiplier(node, x.zero, inputs)?
    } else {
        let weights = QuantizedOperand::new(node, 3, 5)?;
        convolver(node, x.zero, weights)?
    };
    let requantizer = Requantizer::new(node, [1, 4, 6], 7, 1.0)?;
    let bias = node.optional_tensor(8, |dtype| dtype == DType::I32)?;
    node.computes(move |frame| {
        let input = &frame[x.values];
        let input = if is_channels_last { channels_first(input)? } else { input.clone() };
        let sums = convolve(frame, &input)?;
        let bias = frame.get(bias);
        let outputs = sums.dim(-1)?;
        ensure!(bias.is_none_or(|bias| bias.shape() == [outputs]), "the bias is not one value per output");
        let y = requantizer.apply(frame, &sums.affine(None, bias)?)?;
        if is_channels_last { Ok(y) } else { channels_first(&y) }
    })
}
