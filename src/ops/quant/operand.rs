//! The scales and zero points that come with an 8-bit operand or result.

use super::int8_weights::BYTE;
use crate::mlx::{Offset, fused};
use crate::ops::prelude::*;

/// An 8-bit operand and its zero point.
#[derive(Clone, Copy)]
pub struct QuantizedOperand {
    pub values: Operand<Array>,
    pub zero: Option<Operand<Array>>,
}

impl QuantizedOperand {
    pub fn new(node: &mut Binder, values: usize, zero: usize) -> Result<Self> {
        Ok(Self { values: node.tensor(values, BYTE)?, zero: node.optional_tensor(zero, BYTE)? })
    }

    /// As a left operand, for which a vector of zero points has one for each row.
    pub fn rows(self, frame: &Frame) -> Result<Offset> {
        Offset::new(&frame[self.values], frame.get(self.zero).map(per_row).transpose()?.as_ref())
    }

    pub fn columns(self, frame: &Frame) -> Result<Offset> {
        Offset::new(&frame[self.values], frame.get(self.zero))
    }
}

pub fn per_row(parameter: &Array) -> Result<Array> {
    if parameter.rank() == 1 { parameter.unsqueeze(1)?.scalar_if_single() } else { Ok(parameter.clone()) }
}

/// A scale, zero point or bias in a form that does not change the shape of `sums` when it is applied.
pub fn fitted(parameter: &Array, sums: &Array) -> Result<Array> {
    let mut parameter = parameter.scalar_if_single()?;
    if parameter.rank() == sums.rank() + 1 && parameter.rank() > 1 && parameter.dim(-2)? == 1 {
        // The left operand was a vector, so the product has no axis for its rows.
        let mut dims = Shape::from_slice(parameter.shape());
        dims.remove(dims.len() - 2);
        parameter = parameter.reshape(&dims)?;
    }
    let fits = shape::broadcast(sums.shape(), parameter.shape()).is_ok_and(|all| *all == *sums.shape());
    ensure!(fits, "the scale, zero point or bias {parameter} does not fit the product {sums}");
    Ok(parameter)
}

/// Takes the sums of a product or a convolution to the scale and zero point of its result.
#[derive(Clone, Copy)]
pub struct Requantizer {
    factor: Operand<Array>,
    zero: Operand<Array>,
}

impl Requantizer {
    /// `scales` are the inputs that hold those of the two operands and of the result.
    pub fn new(node: &mut Binder, scales: [usize; 3], zero: usize, alpha: f32) -> Result<Self> {
        let scales: Vec<_> = scales.into_iter().map(|index| node.tensor(index, FLOAT)).try_collect()?;
        let factor =
            node.prepared_from(&scales, format!("requantizing factor, times {alpha}"), move |scales| {
                let left = per_row(&scales[0])?.cast(DType::F32)?;
                let right = scales[1].cast(DType::F32)?;
                left.scale(alpha)?.mul(right)?.div(scales[2].cast(DType::F32)?)
            });
        Ok(Self { factor, zero: node.tensor(zero, BYTE)? })
    }

    pub fn apply(self, frame: &Frame, sums: &Array) -> Result<Array> {
        let zero = fitted(&frame[self.zero], sums)?;
        sums.requantize(&fitted(&frame[self.factor], sums)?, Some(&zero), zero.dtype())
    }
}

/// One scale and one zero point for a whole tensor.
#[derive(Clone, Copy)]
pub struct Quantization {
    scale: Operand<Array>,
    zero: Operand<Array>,
}

impl Quantization {
    /// `codes` is the tensor's type. The node need not have the zero point.
    pub fn new(node: &mut Binder, scale: usize, zero: usize, codes: DType) -> Result<Self> {
        ensure!(BYTE(codes), "{codes} is not 8-bit");
        ensure!(!node.has(zero) || node.dtype(zero)? == codes, "input {zero} is not {codes}");
        for index in [scale, zero] {
            ensure!(
                node.constant(index).is_none_or(|given| given.size() == 1),
                "input {index} is not one value"
            );
        }
        let zero = match node.optional_tensor(zero, BYTE)? {
            Some(given) => given,
            None => node.literal(Tensor::scalar(codes, 0))?,
        };
        Ok(Self { scale: node.tensor(scale, |dtype| dtype == DType::F32)?, zero })
    }

    /// The scale and the zero point, as scalars.
    pub fn get(self, frame: &Frame) -> Result<[Array; 2]> {
        let scale = &frame[self.scale];
        let zero = &frame[self.zero];
        ensure!(
            scale.size() == 1 && zero.size() == 1,
            "the scale {scale} or the zero point {zero} is not one value"
        );
        Ok([scale.reshape(&[])?, zero.reshape(&[])?])
    }

    pub fn dequantize(self, frame: &Frame, codes: &Array) -> Result<Array> {
        let [scale, zero] = self.get(frame)?;
        fused([codes, &zero, &scale], |x| x[0].cast(DType::F32)?.sub(&x[1])?.mul(&x[2]))
    }
}
