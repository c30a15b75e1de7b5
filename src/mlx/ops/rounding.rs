//! Rounding floats to the integers of a quantized type.

use anyhow::Result;

use crate::ir::DType;
use crate::mlx::backend::cpu;
use crate::mlx::backend::metal::quantize as metal;
use crate::mlx::backend::metal::trial::{Trial, sample_array};
use crate::mlx::{Array, Reduction, fused};

/// The result of `method` is rounded to even, moved by `zero`, and saturated to `to`.
macro_rules! rounded {
    ($x:ident.$method:ident($parameter:expr), $zero:expr, $to:expr) => {{
        let (least, most) = $to.extremes();
        let zero = $zero.cloned().map_or_else(|| Array::scalar($to, 0), Ok)?;
        let operands = [$x, $parameter, &zero, &Array::scalar($to, least)?, &Array::scalar($to, most)?];
        fn steps(x: &[Array]) -> Result<Array> {
            x[0].cast(DType::F32)?.$method(x[1].cast(DType::F32)?)
        }
        if matches!($to, DType::U8 | DType::I8) {
            fused(operands, |x| to_whole_bytes(&steps(x)?, &x[2..]))
        } else {
            fused(operands, |x| to_codes(&steps(x)?, &x[2..]))
        }
    }};
}

/// `parameters` are the zero point, and the least and the greatest code.
fn to_codes(steps: &Array, parameters: &[Array]) -> Result<Array> {
    let [zero, least, most] = parameters else { unreachable!("there are three") };
    let moved = steps.round()?.add(zero)?;
    // NaN becomes the least value, as on the CPU provider.
    moved.keep_where(&moved.greater(least)?, least)?.minimum(most)?.cast(least.dtype())
}

/// [`to_codes`] for codes that have the whole range of their type.
fn to_whole_bytes(steps: &Array, parameters: &[Array]) -> Result<Array> {
    let dtype = parameters[1].dtype();
    match cpu::saturate(steps, &parameters[0], dtype)? {
        Some(fast) => fast.cast(dtype),
        None => to_codes(steps, parameters),
    }
}

impl Array {
    pub fn quantize(&self, scale: &Self, zero: Option<&Self>, to: DType) -> Result<Self> {
        rounded!(self.div(scale), zero, to)
    }

    /// Whole numbers in float32 as the nearest ones of the 8-bit type `to`.
    pub fn saturate(&self, to: DType) -> Result<Self> {
        if let Some(fast) = cpu::saturate(self, &Self::scalar(DType::F32, 0)?, to)? {
            return fast.cast(to);
        }
        let (least, most) = to.extremes();
        self.keep_where(&self.greater(least)?, least)?.minimum(most)?.cast(to)
    }

    /// Takes these whole sums to the scale of a quantized result.
    pub fn requantize(&self, factor: &Self, zero: Option<&Self>, to: DType) -> Result<Self> {
        rounded!(self.mul(factor), zero, to)
    }

    /// uint8 values, their scale and their zero point, for a range that holds our elements and zero.
    pub fn quantize_dynamically(&self) -> Result<[Self; 3]> {
        static TRIAL: Trial = Trial::new("dynamic quantization", 2);
        if let (stored, Some(order)) = self.untransposed() {
            let [codes, scale, zero] = stored.quantize_dynamically()?;
            return Ok([codes.transpose(order)?, scale, zero]);
        }
        let results = if metal::takes(self) {
            // These are eighths from -10 to 21.875, so neither way has a tie to break.
            let sample = || sample_array(&[3, 3000], 200.0, 0)?.round()?.clip(-80, 175)?.div(8);
            TRIAL.choose(self, sample, metal::run, Self::quantize_by_reductions)?
        } else {
            self.quantize_by_reductions()?
        };
        Ok(std::array::from_fn(|index| results[index].clone()))
    }

    fn quantize_by_reductions(&self) -> Result<Vec<Self>> {
        let least = self.reduce_all(Reduction::Min)?;
        let most = self.reduce_all(Reduction::Max)?;
        let scale = fused([&least, &most], |x| {
            let range = x[1].maximum(0)?.sub(x[0].minimum(0)?)?;
            range.div(255)?.keep_where(&range.not_equal(0)?, 1)
        })?;
        let zero = fused([&least, &scale], |x| {
            let zero = x[0].div(&x[1])?.neg()?;
            zero.keep_where(&zero.greater(0)?, 0)?.minimum(255)?.round()?.cast(DType::U8)
        })?;
        Ok(vec![self.quantize(&scale, Some(&zero), DType::U8)?, scale, zero])
    }
}
