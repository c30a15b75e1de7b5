//! Weights, whose bytes stay where they are until someone asks for them.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};

use super::shape::{self, Shape};
use super::{DType, Tensor};

/// Where a constant's bytes are, in ONNX's packed storage.
pub trait ByteSource: Send + Sync {
    /// Fills `bytes`, or fails if the source holds another number of them.
    fn read(&self, bytes: &mut [u8]) -> Result<()>;

    /// Calls `take` with the bytes if they are in memory already.
    fn lend(&self, _take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        Ok(())
    }
}

impl ByteSource for Tensor {
    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(bytes.len() == self.bytes().len(), "the constant's size does not match its shape");
        bytes.copy_from_slice(self.bytes());
        Ok(())
    }
}

pub struct Constant {
    pub dtype: DType,
    pub shape: Shape,
    pub source: Box<dyn ByteSource>,
}

impl From<Tensor> for Constant {
    fn from(tensor: Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().into(), source: Box::new(tensor) }
    }
}

/// Constants side by side, which are read only when the whole is.
struct Joined {
    parts: Vec<Arc<Constant>>,
    /// How many runs of bytes each part has: the product of the dimensions before the axis.
    runs: usize,
}

impl ByteSource for Joined {
    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        let total: usize = self.parts.iter().map(|part| part.size() * part.dtype.size()).sum();
        ensure!(bytes.len() == total, "the constant's size does not match its shape");
        if total == 0 {
            return Ok(());
        }
        let mut start = 0;
        for part in &self.parts {
            let part = part.load()?;
            let length = part.bytes().len() / self.runs;
            for (run, row) in bytes.chunks_mut(total / self.runs).enumerate() {
                row[start..][..length].copy_from_slice(&part.bytes()[run * length..][..length]);
            }
            start += length;
        }
        Ok(())
    }
}

/// A constant in another float type, which is converted only when it is read.
struct Converted {
    source: Arc<Constant>,
    to: DType,
}

impl ByteSource for Converted {
    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(
            bytes.len() == self.source.size() * self.to.size(),
            "the constant's size does not match its shape"
        );
        let source = self.source.load()?;
        match (source.dtype(), self.to) {
            (DType::F32, DType::F16) => {
                convert(&source, bytes, |x| f16::from_f32(f32::from_le_bytes(x)).to_le_bytes())
            }
            (DType::F16, DType::F32) => {
                convert(&source, bytes, |x| f16::from_le_bytes(x).to_f32().to_le_bytes())
            }
            (DType::BF16, DType::F32) => {
                convert(&source, bytes, |x| bf16::from_le_bytes(x).to_f32().to_le_bytes())
            }
            (from, to) => bail!("a constant cannot be converted from {from} to {to}"),
        }
        Ok(())
    }
}

fn convert<const FROM: usize, const TO: usize>(
    source: &Tensor,
    bytes: &mut [u8],
    f: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for (result, &element) in bytes.as_chunks_mut().0.iter_mut().zip(source.bytes().as_chunks().0) {
        *result = f(element);
    }
}

impl Constant {
    /// A half-precision constant as float32, or a float32 one as float16.
    pub fn converted(source: Arc<Self>, to: DType) -> Self {
        Self { dtype: to, shape: source.shape.clone(), source: Box::new(Converted { source, to }) }
    }

    /// Parts of one type of whole bytes, whose other dimensions agree, joined along `axis`.
    pub fn joined(parts: Vec<Arc<Self>>, axis: usize) -> Self {
        let dtype = parts[0].dtype;
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let runs = shape[..axis].iter().product::<i64>() as usize;
        Self { dtype, shape, source: Box::new(Joined { parts, runs }) }
    }

    /// One that owns its bytes.
    pub fn copied(&self) -> Result<Self> {
        let mut bytes = vec![0; self.dtype.packed_size(self.size())];
        self.source.read(&mut bytes)?;
        let source = Box::new(Tensor::from_bytes(DType::U8, &[bytes.len() as i64], bytes)?);
        Ok(Self { dtype: self.dtype, shape: self.shape.clone(), source })
    }

    pub fn size(&self) -> usize {
        shape::element_count(&self.shape).unwrap_or(usize::MAX)
    }

    /// Writes the elements, one a byte if they are narrower.
    pub fn read(&self, elements: &mut [u8]) -> Result<()> {
        if self.dtype.bits() >= 8 {
            return self.source.read(elements);
        }
        let mut packed = vec![0; self.dtype.packed_size(elements.len())];
        self.source.read(&mut packed)?;
        self.dtype.unpack(&packed, elements);
        Ok(())
    }

    pub fn load(&self) -> Result<Tensor> {
        let mut bytes = Vec::new();
        let size = self.size().saturating_mul(self.dtype.size());
        bytes.try_reserve_exact(size)?;
        bytes.resize(size, 0);
        self.read(&mut bytes)?;
        Tensor::from_bytes(self.dtype, &self.shape, bytes)
    }
}
