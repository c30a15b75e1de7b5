//! Conversions to and from the types under 16 bits that MLX lacks, which arrays hold as bytes.
//!
//! Floats go through tables, so the device does no float arithmetic that could flush a subnormal.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;

use crate::ir::minifloat::{self, Rounding};
use crate::ir::{DType, Tensor};
use crate::mlx::{Array, fused};
use crate::sys::mlx::*;

/// The low bits of a float32, of which rounding needs to know only whether any is set.
const STICKY_BITS: u32 = 18;

thread_local! {
    static ENCODINGS: RefCell<HashMap<(DType, Rounding), Tensor>> = RefCell::default();
}

impl Array {
    /// The values of elements of type `from`, narrow or not, as the native type `to`.
    pub fn decode(&self, from: DType, to: DType) -> Result<Self> {
        if !from.is_minifloat() {
            return self.cast(to);
        }
        let table_type = if to.is_float() { to } else { DType::F32 };
        self.look_up(&Tensor::vector(table_type, (0..=u8::MAX).map(|code| minifloat::decode(from, code))))?
            .cast(to)
    }

    /// Native values as any type. Narrow integers round halves away from zero and keep the low bits.
    pub fn encode(&self, to: DType, rounding: Rounding) -> Result<Self> {
        if to.is_minifloat() {
            let index = fused([&self.cast(DType::F32)?.bitcast(DType::U32)?], |x| {
                let sticky = x[0].bit_and((1u32 << STICKY_BITS) - 1)?.minimum(1)?;
                x[0].unchecked_shift_right(STICKY_BITS)?.bit_or(sticky)
            })?;
            return ENCODINGS.with_borrow_mut(|tables| {
                index.look_up(tables.entry((to, rounding)).or_insert_with(|| encoding(to, rounding)))
            });
        }
        if to.bits() >= 8 {
            return self.cast(to);
        }
        if !self.dtype().is_float() {
            return self.low_bits(to);
        }
        let rounded = fused([self], |x| {
            let magnitude = x[0].widen()?.abs()?;
            let whole = magnitude.floor()?;
            let rounded = whole.add(magnitude.sub(&whole)?.greater_equal(0.5)?)?;
            rounded.negated_where(&x[0].less(0)?)?.cast(DType::I32)
        })?;
        rounded.low_bits(to)
    }

    /// The low bits of integers, as an element of a 2-bit or 4-bit type.
    pub fn low_bits(&self, dtype: DType) -> Result<Self> {
        let mask = Self::scalar(dtype.carrier(), (1 << dtype.bits()) - 1)?;
        let least = Self::scalar(dtype.carrier(), dtype.extremes().0)?;
        fused([self, &mask, &least], |x| x[0].cast(x[1].dtype())?.sub(&x[2])?.bit_and(&x[1])?.add(&x[2]))
    }

    /// `table` has an entry for every value that an element can have.
    fn look_up(&self, table: &Tensor) -> Result<Self> {
        if self.size() == 0 {
            return Self::full(self.shape(), table.dtype(), 0);
        }
        let table = Self::from_tensor(table)?;
        Self::in_memory_order([self], |[x]| kernel!(mlx_take_axis(table.raw(), x.raw(), 0)))
    }
}

fn encoding(dtype: DType, rounding: Rounding) -> Tensor {
    let values = (0..=u32::MAX >> STICKY_BITS).map(|index| f32::from_bits(index << STICKY_BITS));
    Tensor::vector(dtype, values.map(|value| minifloat::encode(dtype, value.into(), rounding)))
}
