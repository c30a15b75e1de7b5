//! Each function of a formula, for a block of float32 elements.

use std::array;
use std::f32::consts::{FRAC_PI_2, FRAC_PI_4, SQRT_2};
use std::hint::select_unpredictable;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd, SimdUnaryOp};
use rten_vecmath::{Cos, Erf, Exp, Gelu, Ln, Ln1p, Sigmoid, Sin, Tanh};

use super::block::{Lines, Row, TILE_WIDTH};
use crate::mlx::ops::parameters::{Binary, Unary};

#[derive(Clone, Copy)]
pub enum Function {
    Unary(Unary),
    Binary(Binary),
    Select,
    Gelu,
    /// Its operands are `x` and the slope.
    LeakyRelu,
    /// `a * b + c`, rounded twice as the two functions would.
    MulAdd,
    /// `minimum(maximum(x, least), most)`.
    Clamp,
    /// `round(x) + zero`, kept within these bounds. NaN becomes the least.
    Saturate([f32; 2]),
    Copy,
    IsNonzero,
    FromInt32Bits,
    RoundToHalf,
    RoundToBfloat,
    WrapToUint8,
    WrapToInt8,
}

/// Below this, `exp(x) - 1` loses digits, and the series has converged.
const EXPM1_SERIES_REACH: f32 = 0.35;
const EXPM1_SERIES: [f32; 7] =
    [1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];

/// The series of `atan(x) / x - 1` in `x * x`, which has converged within tan(π/8).
const ATAN_SERIES: [f32; 8] =
    [-1.0 / 3.0, 1.0 / 5.0, -1.0 / 7.0, 1.0 / 9.0, -1.0 / 11.0, 1.0 / 13.0, -1.0 / 15.0, 1.0 / 17.0];

/// Takes the angle from the nearest of 0, π/4 and π/2. The library has no such function.
#[inline(always)]
fn arctangent<I: Isa>(isa: I, x: I::F32) -> I::F32 {
    let floats = isa.f32();
    let one = floats.one();
    let size = floats.abs(x);
    let is_middling = floats.gt(size, floats.splat(SQRT_2 - 1.0));
    let is_steep = floats.gt(size, floats.splat(SQRT_2 + 1.0));
    macro_rules! by_size {
        ($flat:expr, $middling:expr, $steep:expr) => {
            floats.select($steep, floats.select($middling, $flat, is_middling), is_steep)
        };
    }
    let rise = by_size!(size, floats.sub(size, one), floats.neg(one));
    let run = by_size!(one, floats.add(size, one), size);
    let start = by_size!(floats.zero(), floats.splat(FRAC_PI_4), floats.splat(FRAC_PI_2));
    let slope = floats.div(rise, run);
    let series = floats.poly_eval(floats.mul(slope, slope), &ATAN_SERIES.map(|factor| floats.splat(factor)));
    let angle = floats.add(start, floats.mul_add(slope, series, slope));
    floats.or(angle, floats.and(x, floats.splat(-0.0)))
}

/// Writes `height` rows of results.
///
/// # Safety
///
/// The function's operands and `results` must have that many. They may be the same, but may not overlap
/// otherwise.
#[inline(always)]
pub unsafe fn apply<I: Isa>(isa: I, function: Function, operands: [Lines; 3], results: Lines, height: usize) {
    let floats = isa.f32();
    let ints = isa.i32();
    let zero = floats.zero();
    let one = floats.one();

    macro_rules! vectors {
        (|$($name:ident),*| $body:expr) => {
            for row in 0..height {
                for column in (0..TILE_WIDTH).step_by(floats.len()) {
                    let [$($name,)* ..] = operands;
                    // SAFETY: the caller vouches for each row.
                    $(let $name = unsafe { floats.load_ptr($name.at(row, column)) };)*
                    let result = $body;
                    // SAFETY: as above.
                    unsafe { floats.store_ptr(result, results.at(row, column).cast_mut()) };
                }
            }
        };
    }
    macro_rules! rows {
        (|$($name:ident),*| $body:expr) => {
            for row in 0..height {
                let [$($name,)* ..] = operands;
                // SAFETY: the caller vouches for each row.
                $(let $name = unsafe { $name.at(row, 0).cast::<Row>().read() };)*
                let result: Row = $body;
                // SAFETY: as above.
                unsafe { results.at(row, 0).cast_mut().cast::<Row>().write(result) };
            }
        };
    }
    macro_rules! lanes {
        (|$name:ident| $body:expr) => {
            rows!(|row| {
                let mut result = row;
                for lane in &mut result {
                    let $name = *lane;
                    *lane = $body;
                }
                result
            })
        };
    }
    // NaN wins on either side.
    macro_rules! extreme {
        ($beats:ident, $a:expr, $b:expr) => {{
            let a = $a;
            floats.select(floats.select(a, $b, floats.$beats(a, $b)), a, floats.eq(a, a))
        }};
    }
    macro_rules! holds {
        (|$($name:ident),*| $mask:expr) => {
            vectors!(|$($name),*| floats.select(one, zero, $mask))
        };
    }
    // The library gives zero the wrong sign.
    macro_rules! odd {
        ($function:expr) => {
            vectors!(|x| floats.select(x, $function.eval(isa, x), floats.eq(x, zero)))
        };
    }

    match function {
        Function::Unary(function) => match function {
            Unary::Abs => vectors!(|x| floats.abs(x)),
            Unary::Neg => vectors!(|x| floats.neg(x)),
            Unary::Square => vectors!(|x| floats.mul(x, x)),
            Unary::Round => vectors!(|x| floats.round_ties_even(x)),
            Unary::Not => vectors!(|x| floats.sub(one, x)),
            Unary::Ceil => lanes!(|x| x.ceil()),
            Unary::Floor => lanes!(|x| x.floor()),
            Unary::Sqrt => lanes!(|x| x.sqrt()),
            Unary::Rsqrt => lanes!(|x| x.sqrt().recip()),
            Unary::Sign => {
                lanes!(|x| select_unpredictable(x > 0.0, 1.0, select_unpredictable(x < 0.0, -1.0, 0.0)))
            }
            Unary::Atan => vectors!(|x| arctangent(isa, x)),
            Unary::Cos => vectors!(|x| Cos::new().eval(isa, x)),
            Unary::Erf => vectors!(|x| Erf {}.eval(isa, x)),
            Unary::Exp => vectors!(|x| Exp {}.eval(isa, x)),
            Unary::Log => vectors!(|x| Ln::apply(isa, x)),
            Unary::Log1p => vectors!(|x| Ln1p::apply(isa, x)),
            Unary::Sigmoid => vectors!(|x| Sigmoid {}.eval(isa, x)),
            Unary::Sin => odd!(Sin::new()),
            Unary::Tanh => odd!(Tanh {}),
            Unary::Expm1 => vectors!(|x| {
                let series = floats.poly_eval(x, &EXPM1_SERIES.map(|factor| floats.splat(factor)));
                let is_near = floats.lt(floats.abs(x), floats.splat(EXPM1_SERIES_REACH));
                floats.select(series, floats.sub(Exp {}.eval(isa, x), one), is_near)
            }),
            Unary::Scalar(function) => rows!(|x| x.map(function)),
        },
        Function::Binary(function) => match function {
            Binary::Add => vectors!(|a, b| floats.add(a, b)),
            Binary::Sub => vectors!(|a, b| floats.sub(a, b)),
            Binary::Mul | Binary::And => vectors!(|a, b| floats.mul(a, b)),
            Binary::Div => vectors!(|a, b| floats.div(a, b)),
            Binary::Or => vectors!(|a, b| floats.or(a, b)),
            Binary::Power => rows!(|a, b| array::from_fn(|lane| a[lane].powf(b[lane]))),
            Binary::Maximum => vectors!(|a, b| extreme!(gt, a, b)),
            Binary::Minimum => vectors!(|a, b| extreme!(lt, a, b)),
            Binary::Equal => holds!(|a, b| floats.eq(a, b)),
            Binary::NotEqual => vectors!(|a, b| floats.select(zero, one, floats.eq(a, b))),
            Binary::Less => holds!(|a, b| floats.lt(a, b)),
            Binary::LessEqual => holds!(|a, b| floats.le(a, b)),
            Binary::Greater => holds!(|a, b| floats.gt(a, b)),
            Binary::GreaterEqual => holds!(|a, b| floats.ge(a, b)),
        },
        Function::Select => vectors!(|condition, a, b| floats.select(b, a, floats.eq(condition, zero))),
        Function::Gelu => vectors!(|x| Gelu {}.eval(isa, x)),
        Function::LeakyRelu => {
            vectors!(|x, slope| floats.select(floats.mul(x, slope), x, floats.lt(x, zero)))
        }
        Function::MulAdd => vectors!(|a, b, c| floats.add(floats.mul(a, b), c)),
        Function::Clamp => vectors!(|x, least, most| extreme!(lt, extreme!(gt, x, least), most)),
        Function::Saturate(bounds) => {
            let least = floats.splat(bounds[0]);
            let most = floats.splat(bounds[1]);
            vectors!(|x, zero_point| {
                let moved = floats.add(floats.round_ties_even(x), zero_point);
                floats.min(floats.select(moved, least, floats.gt(moved, least)), most)
            })
        }
        Function::Copy => vectors!(|x| x),
        Function::IsNonzero => vectors!(|x| floats.select(zero, one, floats.eq(x, zero))),
        Function::FromInt32Bits => vectors!(|x| ints.to_float(x.reinterpret_cast())),
        Function::RoundToHalf => rows!(|x| {
            let mut halves = [f16::ZERO; TILE_WIDTH];
            let mut rounded = [0.0; TILE_WIDTH];
            halves.convert_from_f32_slice(&x);
            halves.convert_to_f32_slice(&mut rounded);
            rounded
        }),
        Function::RoundToBfloat => lanes!(|x| bf16::from_f32(x).to_f32()),
        Function::WrapToUint8 => {
            vectors!(|x| ints.to_float(ints.and(floats.to_int_trunc(x), ints.splat(255))))
        }
        Function::WrapToInt8 => {
            vectors!(|x| ints.to_float(ints.shift_right::<24>(ints.shift_left::<24>(floats.to_int_trunc(x)))))
        }
    }
}
