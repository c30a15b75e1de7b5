//! Random numbers from explicit keys, so that no session disturbs another's sequence, or the host's.

use std::cell::Cell;
use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};

use anyhow::Result;

use crate::ir::shape::Span;
use crate::ir::{DType, Tensor};
use crate::mlx::array::raw::raw_shape;
use crate::mlx::runtime::state;
use crate::mlx::{Array, fused};
use crate::sys::mlx::*;

/// A sequence of draws. MLX's generator hashes its key, so counting gives independent ones.
pub struct Generator(Cell<u64>);

impl Generator {
    pub fn new(seed: Option<u64>) -> Self {
        let start = seed.map_or_else(|| RandomState::new().hash_one(()), |seed| seed.rotate_left(32));
        Self(Cell::new(start))
    }

    fn next_key(&self) -> Result<Array> {
        state::with(|state| state.work.effects.is_unrepeatable = true);
        let key = self.0.get();
        // A pass that only measures must not move a seeded sequence.
        if !state::with(|state| state.forbids_evaluation) {
            self.0.set(key.wrapping_add(1));
        }
        Array::from_tensor(&Tensor::vector(DType::U32, [(key >> 32) as u32, key as u32]))
    }

    /// Uniform in `[0, 1)`: float64 if `dtype` is, otherwise float32.
    pub fn uniform(&self, dims: &[i64], dtype: DType) -> Result<Array> {
        let (dtype, word, digits) = match dtype {
            DType::F64 => (DType::F64, DType::U64, f64::MANTISSA_DIGITS),
            _ => (DType::F32, DType::U32, f32::MANTISSA_DIGITS),
        };
        if dims.contains(&0) {
            return Array::full(dims, dtype, 0);
        }
        let raw = raw_shape(&[dims, &[word.size() as i64 / 4]].concat())?;
        let key = self.next_key()?;
        let words =
            kernel!(mlx_random_bits(raw.as_ptr(), raw.len(), 4, key.raw()))?.bitcast(word)?.reshape(dims)?;
        let count = 1u64 << digits;
        fused([&words, &Array::scalar(word, count - 1)?, &Array::scalar(dtype, count)?], |x| {
            x[0].bit_and(&x[1])?.cast(x[2].dtype())?.div(&x[2])
        })
    }

    /// Standard normal, by the Box-Muller transform, in the type that [`Self::uniform`] gives.
    pub fn normal(&self, dims: &[i64], dtype: DType) -> Result<Array> {
        let pair = self.uniform(&[&[2], dims].concat(), dtype)?;
        let half = |index| pair.slice_axis(0, Span::new(index, 1))?.reshape(dims);
        fused([&half(0)?, &half(1)?], |x| x[0].neg()?.log1p()?.mul(-2)?.sqrt()?.mul(x[1].mul(TAU)?.cos()?))
    }
}
