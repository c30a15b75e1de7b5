//! Conversions between floats and quantized values.

use crate::ir::minifloat::Rounding;
use crate::mlx::{formula, fused};
use crate::ops::common::REWRITTEN;
use crate::ops::nn::window::{channels_first, channels_last};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("QuantizeLinear", 10.., quantize_linear)
        .limits("No float6. Divides in float32, whatever `precision` says"),
    op("QuantizeLinear", 1.., quantize_linear).domain("com.microsoft"),
    op("DequantizeLinear", 10.., dequantize_linear).limits("No float6"),
    op("DequantizeLinear", 1.., dequantize_linear).domain("com.microsoft"),
    op("DynamicQuantizeLinear", 11.., dynamic_quantize_linear),
    op("RoundTrip", 1.., round_trip).domain(REWRITTEN),
];

/// Which elements share a scale and a zero point.
#[derive(Clone, Copy, Debug)]
struct Granularity {
    axis: i64,
    block: i64,
}

impl Granularity {
    fn new(node: &mut Binder) -> Result<Self> {
        let axis = node.attr_or("axis", 1)?;
        let block = node.attr_or("block_size", 0)?;
        ensure!(block >= 0, "block_size = {block} is negative");
        Ok(Self { axis, block })
    }

    /// Calls an elementwise `f` on the three, reshaped so that they broadcast.
    fn apply(
        self,
        [x, scale]: [&Array; 2],
        zero: Option<&Array>,
        f: impl Fn(&Array, &Array, Option<&Array>) -> Result<Array>,
    ) -> Result<Array> {
        if let Some(zero) = zero {
            let agrees = zero.shape() == scale.shape() || zero.size() == 1 && scale.size() == 1;
            ensure!(agrees, "the zero point {zero} does not have the shape of the scale {scale}");
        }
        let with_parameters = |x: &Array, dims: &[i64]| {
            f(x, &scale.reshape(dims)?, zero.map(|zero| zero.reshape(dims)).transpose()?.as_ref())
        };
        if scale.size() == 1 && scale.rank() <= 1 {
            return with_parameters(x, &[]);
        }
        let axis = x.axis(self.axis)?;
        let dim = x.dim(self.axis)?;
        if self.block == 0 {
            ensure!(scale.shape() == [dim], "the scale {scale} does not fit axis {axis} of {x}");
            return with_parameters(x, &[vec![dim], vec![1; x.rank() - axis - 1]].concat());
        }
        let block = self.block.min(dim).max(1);
        let count = (dim + block - 1) / block;
        let around = |middle: &[i64]| [&x.shape()[..axis], middle, &x.shape()[axis + 1..]].concat();
        ensure!(
            scale.shape() == around(&[count]),
            "the scale {scale} does not fit blocks of {} on axis {axis} of {x}",
            self.block
        );
        let mut widths = vec![(0, 0); x.rank()];
        widths[axis].1 = count * block - dim;
        let blocks = x.pad(&widths, 0)?.reshape(&around(&[count, block]))?;
        let whole = with_parameters(&blocks, &around(&[count, 1]))?.reshape(&around(&[count * block]))?;
        whole.slice_axis(self.axis, Span::new(0, dim))
    }
}

/// An input as the values that it stands for: narrow floats become float32.
fn decoded(node: &mut Binder, index: usize) -> Result<Operand<Array>> {
    let operand = node.tensor(index, ANY)?;
    let dtype = node.dtype(index)?;
    if !dtype.is_minifloat() {
        return Ok(operand);
    }
    Ok(node.prepared(operand, "decoded", move |x| x.decode(dtype, DType::F32)))
}

fn quantize_linear(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let scale = decoded(node, 1)?;
    let zero = node.optional(2, decoded)?;
    let granularity = Granularity::new(node)?;
    let to = node.output_dtype(0)?;
    let rounding = Rounding { saturate: node.attr_or("saturate", true)?, ..Rounding::default() };
    node.ignore_attr("output_dtype");
    node.ignore_attr("precision");
    node.computes(move |frame| {
        granularity.apply([&frame[x], &frame[scale]], frame.get(zero), |x, scale, zero| {
            if to.is_minifloat() {
                x.cast(DType::F32)?.div(scale)?.affine(None, zero)?.encode(to, rounding)
            } else {
                x.quantize(scale, zero, to)
            }
        })
    })
}

/// Whether the zero points are constant integers that fit the scale and are all zero.
fn is_symmetric(node: &Binder) -> Result<bool> {
    let (Some(scale), Some(zero)) = (node.constant(1), node.constant(2)) else { return Ok(false) };
    Ok(zero.dtype.is_int() && zero.shape == scale.shape && zero.load()?.bytes().iter().all(|&byte| byte == 0))
}

fn dequantize_linear(node: &mut Binder) -> Bound {
    let x = node.tensor(0, ANY)?;
    let from = node.dtype(0)?;
    let scale = decoded(node, 1)?;
    node.ignore_input(2);
    let zero = if is_symmetric(node)? { None } else { node.optional(2, decoded)? };
    let granularity = Granularity::new(node)?;
    let to = node.output_dtype(0)?;
    node.ignore_attr("output_dtype");
    let is_constant = (0..3).all(|index| !node.has(index) || node.constant(index).is_some());
    if is_constant && from == DType::I32 {
        // A bias is no larger as floats, so it is converted once.
        let operands = [x, scale].into_iter().chain(zero).collect_vec();
        let bias = node.prepared_from(&operands, format!("as {to} by {granularity:?}"), move |given| {
            granularity
                .apply([&given[0], &given[1]], given.get(2), |x, scale, zero| dequantize(x, scale, zero, to))
        });
        return node.computes(move |frame| Ok(frame[bias].clone()));
    }
    // A convolution's weights are stored in the order that it needs, which spares a copy in each run.
    let is_window = node.constant(0).is_some_and(|weights| weights.shape.len() > 2) && granularity.block == 0;
    let x = if is_window { node.prepared(x, "channels last", channels_last) } else { x };
    node.computes(move |frame| {
        let x = if is_window { channels_first(&frame[x])? } else { frame[x].clone() };
        // Weights are decoded in each run, so that they stay small.
        let x = if from.is_minifloat() { x.decode(from, DType::F32)? } else { x };
        granularity
            .apply([&x, &frame[scale]], frame.get(zero), |x, scale, zero| dequantize(x, scale, zero, to))
    })
}

fn dequantize(x: &Array, scale: &Array, zero: Option<&Array>, to: DType) -> Result<Array> {
    // The scale's type tells the formula which to give, so that the cast shares its kernel.
    let scale = if scale.dtype() == to { scale.clone() } else { scale.cast(DType::F32)? };
    match zero {
        // float32 would round these before subtracting them.
        Some(zero) if x.dtype() == DType::I32 => dequantize(&x.sub(zero)?, &scale, None, to),
        Some(zero) => {
            fused([x, &scale, zero], |x| x[0].cast(DType::F32)?.sub(&x[2])?.mul(&x[1])?.cast(x[1].dtype()))
        }
        None => fused([x, &scale], |x| x[0].cast(DType::F32)?.mul(&x[1])?.cast(x[1].dtype())),
    }
}

fn dynamic_quantize_linear(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    node.output_count();
    node.computes(move |frame| Ok(frame[x].quantize_dynamically()?.to_vec()))
}

/// Quantizes and dequantizes. `least` and `most` count steps from the first zero point.
fn round_trip(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let step: f32 = node.attr("step")?;
    let least: f32 = node.attr("least")?;
    let most: f32 = node.attr("most")?;
    let shift: f32 = node.attr("shift")?;
    let scale: f32 = node.attr("scale")?;
    node.computes(move |frame| {
        let x = &frame[x];
        formula!(|x, step, least, most, shift, scale| {
            let steps = x.div(step)?.round()?;
            // NaN becomes the least value, and even a shift of zero takes the sign off a negative zero.
            steps.keep_where(&steps.greater(least)?, least)?.minimum(most)?.add(shift)?.mul(scale)
        })?
        .ending_its_kernel()
    })
}
