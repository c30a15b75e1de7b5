//! Conversions between floats and quantized values.

use crate::ir::minifloat::Rounding;
use crate::mlx::fused;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("QuantizeLinear", 10.., quantize_linear)
        .limits("No float6. Divides in float32, whatever `precision` says"),
    op("QuantizeLinear", 1.., quantize_linear).domain("com.microsoft"),
    op("DequantizeLinear", 10.., dequantize_linear).limits("No float6"),
    op("DequantizeLinear", 1.., dequantize_linear).domain("com.microsoft"),
    op("DynamicQuantizeLinear", 11.., dynamic_quantize_linear),
];

/// Which elements share a scale and a zero point.
#[derive(Clone, Copy)]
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

/// `formula` of `x` and a parameter is rounded to even, moved by `zero`, and saturated to `to`.
macro_rules! rounded {
    ($x:ident.$method:ident($parameter:expr), $zero:expr, $to:expr) => {{
        let (least, most) = $to.extremes();
        let zero = $zero.cloned().map_or_else(|| Array::scalar($to, 0), Ok)?;
        fused([$x, $parameter, &zero, &Array::scalar($to, least)?, &Array::scalar($to, most)?], |x| {
            let moved = x[0].cast(DType::F32)?.$method(x[1].cast(DType::F32)?)?.round()?.add(&x[2])?;
            // NaN becomes the least value, as on the CPU provider.
            moved.keep_where(&moved.greater(&x[3])?, &x[3])?.minimum(&x[4])?.cast(x[3].dtype())
        })
    }};
}

fn quantize(x: &Array, scale: &Array, zero: Option<&Array>, to: DType) -> Result<Array> {
    rounded!(x.div(scale), zero, to)
}

/// Takes int32 sums to the scale of a quantized result.
pub fn requantize(sums: &Array, factor: &Array, zero: Option<&Array>, to: DType) -> Result<Array> {
    rounded!(sums.mul(factor), zero, to)
}

/// uint8 values, their scale and their zero point, for a range that holds `x` and zero.
pub fn quantize_dynamically(x: &Array) -> Result<[Array; 3]> {
    let least = x.reduce_all(Reduction::Min)?;
    let most = x.reduce_all(Reduction::Max)?;
    let scale = fused([&least, &most], |x| {
        let range = x[1].maximum(0)?.sub(x[0].minimum(0)?)?;
        range.div(255)?.keep_where(&range.not_equal(0)?, 1)
    })?;
    let zero = fused([&least, &scale], |x| {
        let zero = x[0].div(&x[1])?.neg()?;
        zero.keep_where(&zero.greater(0)?, 0)?.minimum(255)?.round()?.cast(DType::U8)
    })?;
    Ok([quantize(x, &scale, Some(&zero), DType::U8)?, scale, zero])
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
                quantize(x, scale, zero, to)
            }
        })
    })
}

fn dequantize_linear(node: &mut Binder) -> Bound {
    let x = node.tensor(0, ANY)?;
    let from = node.dtype(0)?;
    let scale = decoded(node, 1)?;
    let zero = node.optional(2, decoded)?;
    let granularity = Granularity::new(node)?;
    let to = node.output_dtype(0)?;
    node.ignore_attr("output_dtype");
    node.computes(move |frame| {
        // Weights are decoded in each run, so that they stay small.
        let x = if from.is_minifloat() { frame[x].decode(from, DType::F32)? } else { frame[x].clone() };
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
    node.computes(move |frame| Ok(quantize_dynamically(&frame[x])?.to_vec()))
}
