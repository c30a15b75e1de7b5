//! Matrix products of 8-bit integers.

use super::int8_panels::PackedInt8;
use super::int8_weights::{BYTE, Int8Weights, Layout, WeightInputs};
use super::operand::{QuantizedOperand, Requantizer, fitted, per_row};
use crate::mlx::{Offset, fused};
use crate::ops::common::{MICROSOFT, REWRITTEN, UP_TO_FLOAT32};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MatMulInteger", 10.., matmul_integer),
    op("QLinearMatMul", 10.., qlinear_matmul).limits("Not float8"),
    op("DynamicQuantizeMatMul", 1.., dynamic_quantize_matmul).domain(MICROSOFT),
    op("MatMulIntegerToFloat", 1.., matmul_integer_to_float).domain(MICROSOFT),
    op("QGemm", 1.., qgemm).domain(MICROSOFT),
    op("Int8MatMul", 1.., int8_matmul).domain(REWRITTEN),
    op("Int8Gemm", 1.., |node| {
        let layout = Layout::transposed_if(node.attr("transB")?);
        integer_product(node, layout)
    })
    .domain(REWRITTEN),
    op("Int8Linear", 1.., int8_linear).domain(REWRITTEN),
];

/// The right operand of a product whose sums are scaled afterwards.
pub enum RightOperand {
    Packed(PackedInt8),
    Constant(Int8Weights),
    Computed { operand: QuantizedOperand, is_transposed: bool },
}

impl RightOperand {
    pub fn bind(node: &mut Binder, inputs: WeightInputs) -> Result<Self> {
        if PackedInt8::takes(node, inputs, 1) {
            return Ok(Self::Packed(PackedInt8::bind(node, inputs, 1)?));
        }
        if inputs.dims(node).is_some() {
            return Ok(Self::Constant(Int8Weights::bind(node, inputs)?));
        }
        let operand = QuantizedOperand::new(node, inputs.values, inputs.zero)?;
        Ok(Self::Computed { operand, is_transposed: inputs.layout == Layout::Rows })
    }

    /// The product with `left`, as int32 or as whole numbers in float32.
    pub fn sums(&self, frame: &Frame, left: &Offset) -> Result<Array> {
        match self {
            Self::Packed(weights) => weights.multiply(frame, left)?.cast(DType::F32),
            Self::Constant(weights) => weights.multiply_codes(frame, left, None),
            Self::Computed { operand, is_transposed: false } => left.matmul(&operand.columns(frame)?),
            Self::Computed { operand, is_transposed: true } => left
                .matmul(&Offset::new(&frame[operand.values].matrix_transpose()?, frame.get(operand.zero))?),
        }
    }
}

fn matmul_integer(node: &mut Binder) -> Bound {
    let a = QuantizedOperand::new(node, 0, 2)?;
    let inputs = WeightInputs::unscaled(1, 3);
    if PackedInt8::takes(node, inputs, 1) {
        let weights = PackedInt8::bind(node, inputs, 1)?;
        return node.computes(move |frame| weights.multiply(frame, &a.rows(frame)?));
    }
    if inputs.dims(node).is_some_and(|[depth, _]| depth <= Offset::MOST_DIGIT_TERMS) {
        let weights = Int8Weights::bind(node, inputs)?;
        return node.computes(move |frame| weights.multiply_exactly(frame, &a.rows(frame)?));
    }
    let b = QuantizedOperand::new(node, 1, 3)?;
    node.computes(move |frame| a.rows(frame)?.matmul(&b.columns(frame)?))
}

/// Refuses a constant scale or zero point that the constant weights' columns show to be wrong.
fn check_columns(node: &Binder, weights: usize, parameters: &[usize]) -> Result<()> {
    let Some(&[.., _, width]) = node.constant(weights).map(|weights| &*weights.shape) else { return Ok(()) };
    for &index in parameters {
        if let Some(&count) = node.constant(index).and_then(|given| given.shape.last()) {
            ensure!(count == 1 || count == width, "input {index} has {count} values for {width} columns");
        }
    }
    Ok(())
}

fn qlinear_matmul(node: &mut Binder) -> Bound {
    check_columns(node, 3, &[4, 5, 6, 7])?;
    let a = QuantizedOperand::new(node, 0, 2)?;
    let b = RightOperand::bind(node, WeightInputs::unscaled(3, 5))?;
    let requantizer = Requantizer::new(node, [1, 4, 6], 7, 1.0)?;
    node.computes(move |frame| requantizer.apply(frame, &b.sums(frame, &a.rows(frame)?)?))
}

/// `sums * a_scale * b_scale + bias`, in float32.
pub fn to_float(sums: &Array, [a_scale, b_scale]: [&Array; 2], bias: Option<&Array>) -> Result<Array> {
    let a_scale = &fitted(a_scale, sums)?.cast(DType::F32)?;
    let b_scale = &fitted(b_scale, sums)?.cast(DType::F32)?;
    let Some(bias) = bias else {
        return fused([sums, a_scale, b_scale], |x| x[0].cast(DType::F32)?.mul(x[1].mul(&x[2])?));
    };
    fused([sums, a_scale, b_scale, &fitted(bias, sums)?], |x| {
        x[0].cast(DType::F32)?.mul(x[1].mul(&x[2])?)?.add(&x[3])
    })
}

fn dynamic_quantize_matmul(node: &mut Binder) -> Bound {
    check_columns(node, 1, &[2, 3])?;
    let a = node.tensor(0, FLOAT)?;
    let b = RightOperand::bind(node, WeightInputs::unscaled(1, 3))?;
    let b_scale = node.tensor(2, FLOAT)?;
    let bias = node.optional_tensor(4, FLOAT)?;
    node.computes(move |frame| {
        let [values, a_scale, zero] = frame[a].quantize_dynamically()?;
        let sums = b.sums(frame, &Offset::new(&values, Some(&zero))?)?;
        to_float(&sums, [&a_scale, &frame[b_scale]], frame.get(bias))
    })
}

fn matmul_integer_to_float(node: &mut Binder) -> Bound {
    check_columns(node, 1, &[3, 5])?;
    let a = QuantizedOperand::new(node, 0, 4)?;
    let b = RightOperand::bind(node, WeightInputs::unscaled(1, 5))?;
    let a_scale = node.tensor(2, FLOAT)?;
    let b_scale = node.tensor(3, FLOAT)?;
    let bias = node.optional_tensor(6, FLOAT)?;
    node.computes(move |frame| {
        let sums = b.sums(frame, &a.rows(frame)?)?;
        to_float(&sums, [&frame[a_scale], &frame[b_scale]], frame.get(bias))
    })
}

fn qgemm(node: &mut Binder) -> Bound {
    let alpha = node.attr_or("alpha", 1f32)?;
    let flip_a = node.attr_or("transA", false)?;
    let flip_b = node.attr_or("transB", false)?;
    let a = QuantizedOperand::new(node, 0, 2)?;
    let b = RightOperand::bind(
        node,
        WeightInputs { layout: Layout::transposed_if(flip_b), ..WeightInputs::unscaled(3, 5) },
    )?;
    let c = node.optional_tensor(6, |dtype| dtype == DType::I32)?;
    let sums = move |frame: &Frame| {
        let values = &frame[a.values];
        values.dims::<2>()?;
        let values = if flip_a { values.matrix_transpose()? } else { values.clone() };
        let zero = frame.get(a.zero).map(per_row).transpose()?;
        let sums = b.sums(frame, &Offset::new(&values, zero.as_ref())?)?;
        sums.dims::<2>()?;
        match frame.get(c) {
            Some(c) => fused([&sums, &fitted(c, &sums)?], |x| x[0].add(&x[1])),
            None => Ok(sums),
        }
    };
    ensure!(node.has(7) == node.has(8), "y_scale and y_zero_point must come together");
    if node.has(7) {
        let requantizer = Requantizer::new(node, [1, 4, 7], 8, alpha)?;
        return node.computes(move |frame| requantizer.apply(frame, &sums(frame)?));
    }
    let a_scale = node.tensor(1, FLOAT)?;
    let a_scale =
        node.prepared(a_scale, format!("by row, times {alpha}"), move |scale| per_row(scale)?.scale(alpha));
    let b_scale = node.tensor(4, FLOAT)?;
    node.computes(move |frame| to_float(&sums(frame)?, [&frame[a_scale], &frame[b_scale]], None))
}

/// A product of dynamically quantized codes and constant weights, with both scales applied.
fn int8_matmul(node: &mut Binder) -> Bound {
    ensure!(node.output_dtype(0)? == DType::F32, "the product is not float32");
    if node.device().packs_weights() {
        return integer_product(node, Layout::Columns);
    }
    let codes = node.tensor(0, BYTE)?;
    let scale = node.tensor(2, FLOAT)?;
    let zero = node.tensor(3, BYTE)?;
    let weights = Int8Weights::bind(node, WeightInputs { scale: Some(4), ..WeightInputs::unscaled(1, 5) })?;
    node.computes(move |frame| {
        weights.multiply_codes(frame, &Offset::new(&frame[codes], Some(&frame[zero]))?, Some(&frame[scale]))
    })
}

/// What the rewritten integer layers have in common. Their inputs are the codes, the weights, the codes'
/// scale and zero point, those of the weights, and any float bias.
pub struct IntegerLayer {
    pub codes: QuantizedOperand,
    pub weights: PackedInt8,
    scale: Operand<Array>,
    bias: Option<Operand<Array>>,
}

impl IntegerLayer {
    pub fn bind(node: &mut Binder, layout: Layout, groups: i64) -> Result<Self> {
        let weights =
            PackedInt8::bind(node, WeightInputs { values: 1, scale: Some(4), zero: 5, layout }, groups)?;
        let scales = [node.tensor(2, FLOAT)?, node.tensor(4, FLOAT)?];
        let scale = node.prepared_from(&scales, "multiplied", |scales| {
            scales[0].reshape(&[])?.cast(DType::F32)?.mul(scales[1].reshape(&[-1])?)
        });
        Ok(Self {
            codes: QuantizedOperand::new(node, 0, 3)?,
            weights,
            scale,
            bias: node.optional_tensor(6, FLOAT)?,
        })
    }

    /// The floats that these int32 sums stand for, and the bias that is still to be added.
    pub fn scaled<'a>(&self, frame: &'a Frame, sums: &Array) -> Result<(Array, Option<&'a Array>)> {
        Ok((sums.cast(DType::F32)?.mul(&frame[self.scale])?, frame.get(self.bias)))
    }
}

fn integer_product(node: &mut Binder, layout: Layout) -> Bound {
    let layer = IntegerLayer::bind(node, layout, 1)?;
    node.computes(move |frame| {
        let (y, bias) = layer.scaled(frame, &layer.weights.multiply(frame, &layer.codes.rows(frame)?)?)?;
        y.affine(None, bias.map(|bias| fitted(bias, &y)).transpose()?.as_ref())
    })
}

/// A product of floats and dequantized weights, with any bias.
fn int8_linear(node: &mut Binder) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let layout = Layout::transposed_if(node.attr("transB")?);
    let weights = Int8Weights::bind(node, WeightInputs { values: 1, scale: Some(2), zero: 3, layout })?;
    let bias = node.optional_tensor(4, UP_TO_FLOAT32)?;
    node.computes(move |frame| {
        let y = weights.multiply(frame, &frame[x])?;
        match frame.get(bias) {
            Some(bias) => y.add(fitted(bias, &y)?),
            None => Ok(y),
        }
    })
}
