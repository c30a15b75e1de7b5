//! Broadcasting arithmetic, comparison and conversion.

use crate::mlx::backend::{quirks, stream};
use crate::mlx::runtime::counters;
use anyhow::Result;

use super::parameters::{Binary, Unary};
use crate::ir::DType;
use crate::mlx::array::raw::raw_dtype;
use crate::mlx::backend::cpu;
use crate::mlx::{Array, IntoArray, fused};
use crate::sys::mlx::*;

/// Methods that are one MLX call. `=> f` names the float64 function to use in its place, where
/// MLX's has only float32 accuracy, and `[Name]` its name in the CPU's fused kernel.
macro_rules! unary {
    ($($method:ident: $function:ident $([$($ours:tt)*])? $(=> $exact:path)?,)*) => {$(
        pub fn $method(&self) -> Result<Self> {
            Self::in_memory_order([self], |[x]| {
                $(if x.dtype() == DType::F64 {
                    return x.map_f64($exact);
                })?
                $(if let Some(result) = cpu::unary(Unary::$($ours)*, x)? {
                    return Ok(result);
                })?
                kernel!($function(x.raw()))
            })
        }
    )*};
}

macro_rules! binary {
    ($($visibility:vis $method:ident: $function:ident $([$ours:ident])?,)*) => {$(
        $visibility fn $method(&self, other: impl IntoArray) -> Result<Self> {
            let other = other.into_array(self.dtype())?;
            Self::in_memory_order([self, &other], |[a, b]| {
                $(if let Some(result) = cpu::binary(Binary::$ours, a, b)? {
                    return Ok(result);
                })?
                kernel!($function(a.raw(), b.raw()))
            })
        }
    )*};
}

unsafe fn round_to_even(result: *mut mlx_array, x: mlx_array, stream: mlx_stream) -> i32 {
    // SAFETY: the caller's handles pass straight through.
    unsafe { mlx_round(result, x, 0, stream) }
}

/// The library's gives numbers for some negative ones.
fn acosh(x: f32) -> f32 {
    if x < 1.0 { f32::NAN } else { libm::acoshf(x) }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + libm::exp(-x))
}

impl Array {
    unary! {
        abs: mlx_abs [Abs],
        acos: mlx_arccos [Scalar(libm::acosf)],
        acosh: mlx_arccosh [Scalar(acosh)],
        asin: mlx_arcsin [Scalar(libm::asinf)],
        asinh: mlx_arcsinh [Scalar(libm::asinhf)],
        atan: mlx_arctan [Atan],
        atanh: mlx_arctanh [Scalar(libm::atanhf)],
        bit_not: mlx_bitwise_invert,
        ceil: mlx_ceil [Ceil],
        cos: mlx_cos [Cos] => libm::cos,
        cosh: mlx_cosh [Scalar(libm::coshf)],
        erf: mlx_erf [Erf] => libm::erf,
        exp: mlx_exp [Exp] => libm::exp,
        expm1: mlx_expm1 [Expm1] => libm::expm1,
        floor: mlx_floor [Floor],
        log: mlx_log [Log],
        log1p: mlx_log1p [Log1p] => libm::log1p,
        neg: mlx_negative [Neg],
        not: mlx_logical_not [Not],
        round: round_to_even [Round],
        rsqrt: mlx_rsqrt [Rsqrt],
        sigmoid: mlx_sigmoid [Sigmoid] => sigmoid,
        sign: mlx_sign [Sign],
        sin: mlx_sin [Sin] => libm::sin,
        sinh: mlx_sinh [Scalar(libm::sinhf)],
        sqrt: mlx_sqrt [Sqrt],
        square: mlx_square [Square],
        tan: mlx_tan [Scalar(libm::tanf)],
        tanh: mlx_tanh [Tanh],
    }

    binary! {
        pub add: mlx_add [Add],
        pub sub: mlx_subtract [Sub],
        pub mul: mlx_multiply [Mul],
        pub maximum: mlx_maximum [Maximum],
        pub minimum: mlx_minimum [Minimum],
        pub equal: mlx_equal [Equal],
        pub not_equal: mlx_not_equal [NotEqual],
        pub less: mlx_less [Less],
        pub less_equal: mlx_less_equal [LessEqual],
        pub greater: mlx_greater [Greater],
        pub greater_equal: mlx_greater_equal [GreaterEqual],
        pub and: mlx_logical_and [And],
        pub or: mlx_logical_or [Or],
        pub bit_and: mlx_bitwise_and,
        pub bit_or: mlx_bitwise_or,
        pub bit_xor: mlx_bitwise_xor,
        floored_remainder: mlx_remainder,
        unchecked_shift_left: mlx_left_shift,
        pub(in crate::mlx) unchecked_shift_right: mlx_right_shift,
        float_divide: mlx_divide [Div],
        // Which way this rounds a negative quotient depends on MLX's version.
        rounding_divide: mlx_floor_divide,
        power: mlx_power [Power],
    }

    /// Converts the values. Narrow types are their carriers here, and are not decoded.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype.carrier() {
            return Ok(self.clone());
        }
        Self::in_memory_order([self], |[x]| {
            cpu::cast(x, dtype)?.map_or_else(|| kernel!(mlx_astype(x.raw(), raw_dtype(dtype))), Ok)
        })
    }

    /// Half-precision values as float32, for sums and squares that would overflow or stall.
    pub fn widen(&self) -> Result<Self> {
        self.cast(if self.dtype().is_half() { DType::F32 } else { self.dtype() })
    }

    /// Applies `f` with half-precision operands as float32, and gives the result the first one's type.
    pub fn in_float32<const N: usize>(
        operands: [&Self; N],
        f: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        let mut wide: Vec<Self> = Vec::with_capacity(N);
        for (index, operand) in operands.iter().enumerate() {
            // An array that comes twice, as one that stands in for an absent operand does, is converted once.
            let earlier = operands[..index].iter().position(|earlier| earlier.is_same(operand));
            wide.push(match earlier {
                Some(earlier) => wide[earlier].clone(),
                None => operand.widen()?,
            });
        }
        f(std::array::from_fn(|index| &wide[index]))?.cast(operands[0].dtype())
    }

    /// Builds one kernel that a GPU runs with float32 sums. The CPU's would round each step to half precision.
    pub(super) fn with_gpu_sums<const N: usize>(
        operands: [&Self; N],
        f: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        if operands[0].dtype().is_half() && quirks::SERIAL_SUMS.is_present() {
            return counters::as_one_kernel(|| stream::on_plain_cpu(|| Self::in_float32(operands, f)));
        }
        f(operands)
    }

    /// `self` where `condition` holds, `other` elsewhere.
    pub fn keep_where(&self, condition: &Self, other: impl IntoArray) -> Result<Self> {
        let other = other.into_array(self.dtype())?;
        Self::in_memory_order([self, &other, condition], |[a, b, c]| {
            cpu::select(c, a, b)?.map_or_else(|| kernel!(mlx_where(c.raw(), a.raw(), b.raw())), Ok)
        })
    }

    /// Integers truncate toward zero, and a zero divisor among them fails the run.
    pub fn div(&self, divisor: impl IntoArray) -> Result<Self> {
        let divisor = divisor.into_array(self.dtype())?;
        if self.dtype().is_float() {
            return self.float_divide(divisor);
        }
        let safe_divisor = self.safe_divisor(&divisor)?;
        if !self.dtype().is_signed_int() {
            return self.rounding_divide(safe_divisor);
        }
        let quotient =
            fused([self, &safe_divisor], |x| x[0].rounding_divide(&x[1])?.toward_zero(&x[0], &x[1]))?;
        if divisor.is_known_to(|value| value != -1) {
            return Ok(quotient);
        }
        quotient.keep_where(&divisor.not_equal(-1)?, self.neg()?)
    }

    /// This quotient, rounded either down or toward zero, as one that is rounded toward zero.
    fn toward_zero(&self, dividend: &Self, divisor: &Self) -> Result<Self> {
        // Only rounding down leaves a remainder whose sign is not the dividend's.
        let remainder = dividend.sub(self.mul(divisor)?)?;
        let is_too_low = remainder.less(0)?.not_equal(dividend.less(0)?)?.and(remainder.not_equal(0)?)?;
        self.add(is_too_low)
    }

    /// What is left of a division that rounds down, which has the divisor's sign.
    pub fn modulo(&self, divisor: &Self) -> Result<Self> {
        if self.dtype().is_int() {
            return self.floored_remainder(self.safe_divisor(divisor)?);
        }
        fused([self, divisor], |x| x[0].floored_remainder(&x[1])?.abs()?.negated_where(&x[1].less(0)?))
    }

    /// What is left of a division that truncates, which has the dividend's sign.
    pub fn remainder(&self, divisor: &Self) -> Result<Self> {
        if self.dtype().is_float() {
            return fused([self, divisor], |x| {
                x[0].abs()?.floored_remainder(x[1].abs()?)?.negated_where(&x[0].less(0)?)
            });
        }
        fused([self, &self.safe_divisor(divisor)?], |x| {
            let floored = x[0].floored_remainder(&x[1])?;
            floored
                .keep_where(&x[0].less(0)?.equal(x[1].less(0)?)?.or(floored.equal(0)?)?, floored.sub(&x[1])?)
        })
    }

    /// An amount that is negative, or the type's width or more, shifts every bit out.
    pub fn shift_left(&self, amount: &Self) -> Result<Self> {
        fused([self, amount], |x| {
            let safe = x[1].bit_and(x[0].dtype().bits() as i64 - 1)?;
            x[0].unchecked_shift_left(&safe)?.keep_where(&safe.equal(&x[1])?, 0)
        })
    }

    /// Like [`Self::shift_left`]. Signed integers keep their sign.
    pub fn shift_right(&self, amount: &Self) -> Result<Self> {
        fused([self, amount], |x| {
            let most = x[0].dtype().bits() as i64 - 1;
            let safe = x[1].bit_and(most)?;
            let emptied = x[0].unchecked_shift_right(most)?.unchecked_shift_right(1)?;
            x[0].unchecked_shift_right(&safe)?.keep_where(&safe.equal(&x[1])?, emptied)
        })
    }

    pub(in crate::mlx) fn negated_where(&self, condition: &Self) -> Result<Self> {
        self.neg()?.keep_where(condition, self)
    }

    /// NaN stays NaN, and `high` wins if it is below `low`.
    pub fn clip(&self, low: impl IntoArray, high: impl IntoArray) -> Result<Self> {
        let low = low.into_array(self.dtype())?;
        let high = high.into_array(self.dtype())?;
        fused([self, &low, &high], |x| x[0].maximum(&x[1])?.minimum(&x[2]))
    }

    /// `divisor` with 1 in place of the integers that can trap: 0, which fails the run, and -1.
    pub(in crate::mlx) fn safe_divisor(&self, divisor: &Self) -> Result<Self> {
        if self.size() == 0 || divisor.is_known_to(|value| value != 0 && value != -1) {
            return Ok(divisor.clone());
        }
        let mut traps = divisor.equal(0)?;
        traps.fail_if_any("integer division by zero")?;
        if divisor.dtype().is_signed_int() {
            traps = traps.or(divisor.equal(-1)?)?;
        }
        Self::scalar(divisor.dtype(), 1)?.keep_where(&traps, divisor)
    }

    /// Operands of one type. An integer to a negative power truncates toward zero.
    pub fn pow(&self, exponent: impl IntoArray) -> Result<Self> {
        let exponent = exponent.into_array(self.dtype())?;
        if !self.dtype().is_signed_int() || exponent.is_known_to(|value| value >= 0) {
            return self.power(exponent);
        }
        let negative = exponent.less(0)?;
        let power = self.power(exponent.bit_and(1)?.keep_where(&negative, &exponent)?)?;
        power.keep_where(&negative.not()?.or(self.abs()?.equal(1)?)?, 0)
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::ir::Tensor;
    use crate::mlx::{Device, on_owner};

    #[test]
    fn a_quotient_truncates_whichever_way_mlx_rounds() {
        let pairs = (i8::MIN..=i8::MAX).cartesian_product(i8::MIN..=i8::MAX);
        let pairs = pairs
            .filter(|&(_, b)| b != 0 && b != -1)
            .map(|(a, b)| (f64::from(a), f64::from(b)))
            .collect_vec();
        let column = |value: &dyn Fn(f64, f64) -> f64| {
            Array::from_tensor(&Tensor::vector(DType::I8, pairs.iter().map(|&(a, b)| value(a, b) as i64)))
        };
        let check = || {
            let wanted = column(&|a, b| (a / b).trunc())?.read_back()?;
            for round in [f64::floor, f64::trunc] {
                let quotient = column(&|a, b| round(a / b))?;
                assert_eq!(
                    quotient.toward_zero(&column(&|a, _| a)?, &column(&|_, b| b)?)?.read_back()?,
                    wanted
                );
            }
            Ok(())
        };
        on_owner(Device::Cpu, check).unwrap();
    }
}
