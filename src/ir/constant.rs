//! Weights, whose bytes stay where they are until someone asks for them.

use std::sync::Arc;

use anyhow::{Result, ensure};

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

impl Constant {
    /// Parts of one type of whole bytes, whose other dimensions agree, joined along `axis`.
    pub fn joined(parts: Vec<Arc<Self>>, axis: usize) -> Self {
        let dtype = parts[0].dtype;
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let runs = shape[..axis].iter().product::<i64>() as usize;
        Self { dtype, shape, source: Box::new(Joined { parts, runs }) }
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
