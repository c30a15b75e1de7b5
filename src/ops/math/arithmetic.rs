//! Elementwise arithmetic.

use half::{bf16, f16};

use crate::mlx::fused;
use crate::ops::common::{binary, unary, unary_or_on_host};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Add", 7.., |node| arithmetic(node, |a, b| a.add(b), i128::checked_add, |a, b| a + b)),
    op("Sub", 7.., |node| arithmetic(node, |a, b| a.sub(b), i128::checked_sub, |a, b| a - b)),
    op("Mul", 7.., |node| arithmetic(node, |a, b| a.mul(b), |a, b| Some(a.wrapping_mul(b)), |a, b| a * b)),
    op("Div", 7.., |node| arithmetic(node, |a, b| a.div(b), i128::checked_div, |a, b| a / b)),
    op("Pow", 7.., pow),
    op("Sqrt", 6.., |node| unary_or_on_host(node, FLOAT, Array::sqrt, |x| x.to_f64().sqrt().into())),
    op("Mod", 10.., modulo),
    op("Reciprocal", 6.., |node| {
        unary_or_on_host(node, FLOAT, |x| Array::scalar(x.dtype(), 1)?.div(x), |x| x.to_f64().recip().into())
    }),
    op("Neg", 6.., |node| unary_or_on_host(node, NUMERIC, Array::neg, |x| either(x, |x| -x, |x| -x))),
    op("Abs", 6.., |node| unary_or_on_host(node, NUMERIC, Array::abs, |x| either(x, i128::abs, f64::abs))),
    op("Floor", 6.., |node| unary_or_on_host(node, FLOAT, Array::floor, |x| x.to_f64().floor().into())),
    op("Ceil", 6.., |node| unary_or_on_host(node, FLOAT, Array::ceil, |x| x.to_f64().ceil().into())),
    op("Round", 11.., |node| {
        unary_or_on_host(node, FLOAT, Array::round, |x| x.to_f64().round_ties_even().into())
    }),
    op("Sign", 9.., |node| unary(node, NUMERIC, sign)),
    op("Max", 6.., |node| extreme(node, |a, b| a.maximum(b), larger)),
    op("Min", 6.., |node| extreme(node, |a, b| a.minimum(b), smaller)),
    op("Sum", 6.., |node| total(node, false)),
    op("Mean", 6.., |node| total(node, true)),
    op("Clip", 6.., clip),
];

/// On the host, narrower floats are computed as float64 and rounded once, which gives the same bits.
fn arithmetic(
    node: &mut Binder,
    f: fn(&Array, &Array) -> Result<Array>,
    ints: fn(i128, i128) -> Option<i128>,
    floats: fn(f64, f64) -> f64,
) -> Bound {
    binary(node, NUMERIC, f, move |a, b| match (a, b) {
        (Number::Int(a), Number::Int(b)) => ints(a, b).map(Number::Int),
        _ => Some(floats(a.to_f64(), b.to_f64()).into()),
    })
}

fn pow(node: &mut Binder) -> Bound {
    let base = node.tensor(0, NUMERIC)?;
    let scalar = node.constant(1).filter(|exponent| exponent.shape.is_empty());
    let known = scalar.map(|exponent| exponent.load()).transpose()?.map(|exponent| exponent.floats()[0]);
    if known == Some(2.0) || known == Some(3.0) {
        node.ignore_input(1);
        return node.computes(move |frame| {
            let square = frame[base].square()?;
            if known == Some(2.0) { Ok(square) } else { square.mul(&frame[base]) }
        });
    }
    let exponent = node.tensor(1, NUMERIC)?;
    node.computes(move |frame| {
        let base = &frame[base];
        let exponent = &frame[exponent];
        if base.dtype().is_float() {
            return float_power(base, exponent);
        }
        if exponent.dtype() == base.dtype() {
            return base.pow(exponent);
        }
        let whole = base.pow(small_exponent(exponent)?.cast(base.dtype())?)?;
        if exponent.dtype().is_int() {
            return Ok(whole);
        }
        // Whole exponents stay exact, even where the device has no float64.
        let float = Array::widest_float();
        let fractional = base.cast(float)?.pow(exponent.cast(float)?)?.cast(base.dtype())?;
        whole.keep_where(&exponent.floor()?.equal(exponent)?, fractional)
    })
}

/// A float to the power of any type, none of whose value is lost on the way.
fn float_power(base: &Array, exponent: &Array) -> Result<Array> {
    if base.dtype() == exponent.dtype() {
        return base.pow(exponent);
    }
    if exponent.dtype().is_float() {
        let common = if exponent.dtype() == DType::F64 { DType::F64 } else { base.widen()?.dtype() };
        return base.cast(common)?.pow(exponent.cast(common)?);
    }
    // A large integer may become even as a float, so the sign comes from the integer itself.
    fused([base, exponent], |x| {
        let base = x[0].widen()?;
        let size = base.abs()?.pow(x[1].cast(base.dtype())?)?;
        let has_sign = base.less(0)?.or(Array::scalar(base.dtype(), 1)?.div(&base)?.less(0)?)?;
        size.neg()?.keep_where(&has_sign.and(x[1].bit_and(1)?.not_equal(0)?)?, size)
    })
}

/// Whole exponents that fit any integer type, with the same sign and parity. Past 64, only those decide
/// a power that an integer can hold.
fn small_exponent(exponent: &Array) -> Result<Array> {
    fused([exponent], |x| {
        let exponent = x[0].widen()?;
        let dtype = exponent.dtype();
        let parity = if dtype.is_int() {
            exponent.bit_and(1)?
        } else {
            exponent.div(2)?.floor()?.mul(2)?.not_equal(&exponent)?.cast(dtype)?
        };
        let least = if dtype.is_float() || dtype.is_signed_int() { -64 } else { 0 };
        let clipped = exponent.maximum(least)?.minimum(64)?;
        exponent.keep_where(&clipped.equal(&exponent)?, clipped.add(parity)?)
    })
}

fn either(x: Number, int: fn(i128) -> i128, float: fn(f64) -> f64) -> Number {
    match x {
        Number::Int(x) => Number::Int(int(x)),
        Number::Float(x) => Number::Float(float(x)),
    }
}

/// NaN wins, as it does in MLX.
pub fn larger(a: Number, b: Number) -> Number {
    if a > b || a.to_f64().is_nan() { a } else { b }
}

pub fn smaller(a: Number, b: Number) -> Number {
    if a < b || a.to_f64().is_nan() { a } else { b }
}

fn sign(x: &Array) -> Result<Array> {
    fused([x], |x| x[0].sign()?.keep_where(&x[0].equal(&x[0])?, &x[0]))
}

fn modulo(node: &mut Binder) -> Bound {
    if node.attr_or("fmod", false)? {
        return arithmetic(node, Array::remainder, i128::checked_rem, |a, b| a % b);
    }
    arithmetic(
        node,
        Array::modulo,
        |a, b| Some((a.checked_rem(b)? + b) % b),
        |a, b| (if a % b != 0.0 && (a < 0.0) != (b < 0.0) { a % b + b } else { a % b }).copysign(b),
    )
}

fn extreme(
    node: &mut Binder,
    f: fn(&Array, &Array) -> Result<Array>,
    host: fn(Number, Number) -> Number,
) -> Bound {
    let all = node.tensors(NUMERIC)?;
    let dtype = node.dtype(0)?;
    let first = all[0];
    let rest = all[1..].to_vec();
    let host_rest = all[1..].to_vec();
    let lowering =
        node.computes(move |frame| rest.iter().try_fold(frame[first].clone(), |a, &b| f(&a, &frame[b])))?;
    Ok(lowering.or_on_host(move |frame| {
        host_rest.iter().try_fold(frame.host(first).clone(), |a, &b| {
            Tensor::zip([&a, frame.host(b)], dtype, |[a, b]| Some(host(a, b)))
        })
    }))
}

fn total(node: &mut Binder, averages: bool) -> Bound {
    let terms = node.tensors(FLOAT)?;
    node.computes(move |frame| {
        let first = &frame[terms[0]];
        // One addition rounds once in any precision.
        let first = if averages || terms.len() > 2 { first.widen()? } else { first.clone() };
        let sum = terms[1..].iter().try_fold(first, |sum, &term| sum.add(&frame[term]))?;
        if averages { sum.div(terms.len() as i64) } else { Ok(sum) }
    })
}

fn clip(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let dtype = node.dtype(0)?;
    let (least, most) = match dtype {
        DType::F16 => (f16::MIN.into(), f16::MAX.into()),
        DType::BF16 => (bf16::MIN.into(), bf16::MAX.into()),
        DType::F32 => (f32::MIN.into(), f32::MAX.into()),
        DType::F64 => (f64::MIN.into(), f64::MAX.into()),
        _ => dtype.extremes(),
    };
    let mut bound = |index, name, default: Number| match node.optional_tensor(index, NUMERIC)? {
        Some(given) => Ok(given),
        None => {
            let value = node.optional_attr::<f32>(name)?.map_or(default, Number::from);
            node.literal(Tensor::scalar(dtype, value))
        }
    };
    let low = bound(1, "min", least)?;
    let high = bound(2, "max", most)?;
    let lowering = node.computes(move |frame| {
        let scalar = |bound: &Array| bound.reshape(&[]).context("min and max must be scalars");
        frame[x].clip(scalar(&frame[low])?, scalar(&frame[high])?)
    })?;
    Ok(lowering.or_on_host(move |frame| {
        let low = frame.host(low).reshape(&[]).ok()?;
        let high = frame.host(high).reshape(&[]).ok()?;
        Tensor::zip([frame.host(x), &low, &high], dtype, |[x, low, high]| Some(smaller(larger(x, low), high)))
    }))
}
