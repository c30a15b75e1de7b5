//! A small row-major tensor on the host.

use anyhow::{Result, ensure};

use super::shape::{self, Shape};
use super::{DType, Number};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    bytes: Vec<u8>,
}

impl Tensor {
    /// Up to this many elements, the host computes a result faster than a kernel is launched.
    pub const SMALL: usize = 256;
    /// Integers up to this many, such as an attention mask, are still quicker to go
    /// through on the host than it is to wait for the device's result.
    pub const WORTH_A_READ_BACK: usize = 1 << 18;

    pub fn from_bytes(dtype: DType, shape: &[i64], bytes: Vec<u8>) -> Result<Self> {
        let size = shape::element_count(shape)?.checked_mul(dtype.size());
        ensure!(size == Some(bytes.len()), "{} bytes do not make a {dtype}{shape:?}", bytes.len());
        Ok(Self { dtype: dtype.carrier(), shape: shape.into(), bytes })
    }

    pub fn new(dtype: DType, shape: &[i64], values: impl IntoIterator<Item: Into<Number>>) -> Result<Self> {
        let mut bytes = Vec::new();
        values.into_iter().for_each(|value| dtype.encode(value.into(), &mut bytes));
        Self::from_bytes(dtype, shape, bytes)
    }

    pub fn vector(dtype: DType, values: impl IntoIterator<Item: Into<Number>>) -> Self {
        let mut bytes = Vec::new();
        values.into_iter().for_each(|value| dtype.encode(value.into(), &mut bytes));
        Self {
            dtype: dtype.carrier(),
            shape: Shape::from_elem((bytes.len() / dtype.size()) as i64, 1),
            bytes,
        }
    }

    pub fn scalar(dtype: DType, value: impl Into<Number>) -> Self {
        Self { shape: Shape::new(), ..Self::vector(dtype, [value]) }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn size(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub fn numbers(&self) -> impl ExactSizeIterator<Item = Number> + Clone {
        self.bytes.chunks_exact(self.dtype.size()).map(|bytes| self.dtype.decode(bytes))
    }

    pub fn ints(&self) -> Vec<i64> {
        self.numbers().map(|number| number.to_int().clamp(i64::MIN.into(), i64::MAX.into()) as i64).collect()
    }

    pub fn floats(&self) -> Vec<f64> {
        self.numbers().map(Number::to_f64).collect()
    }

    pub fn is_finite(&self) -> bool {
        if self.dtype == DType::F32 {
            // Weights are large, and this is many times faster than decoding each.
            return self.bytes.as_chunks().0.iter().all(|&bytes| f32::from_le_bytes(bytes).is_finite());
        }
        self.numbers().all(|number| number.to_f64().is_finite())
    }

    pub fn reshape(&self, target: &[i64]) -> Result<Self> {
        Ok(Self { shape: shape::reshaped(&self.shape, target)?, ..self.clone() })
    }
}
