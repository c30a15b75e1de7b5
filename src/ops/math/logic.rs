//! Comparisons, selection, and operations on booleans and bits.

use crate::ops::common::{binary, unary, unary_or_on_host};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Equal", 7.., |node| relation(node, NATIVE, |a, b| a.equal(b), Number::eq)),
    op("Less", 7.., |node| relation(node, NUMERIC, |a, b| a.less(b), Number::lt)),
    op("LessOrEqual", 12.., |node| relation(node, NUMERIC, |a, b| a.less_equal(b), Number::le)),
    op("Greater", 7.., |node| relation(node, NUMERIC, |a, b| a.greater(b), Number::gt)),
    op("GreaterOrEqual", 12.., |node| relation(node, NUMERIC, |a, b| a.greater_equal(b), Number::ge)),
    op("And", 7.., |node| relation(node, BOOL, |a, b| a.and(b), |a, b| holds(*a) && holds(*b))),
    op("Or", 7.., |node| relation(node, BOOL, |a, b| a.or(b), |a, b| holds(*a) || holds(*b))),
    op("Xor", 7.., |node| relation(node, BOOL, |a, b| a.not_equal(b), Number::ne)),
    op("Not", 1.., |node| unary_or_on_host(node, BOOL, Array::not, |x| (!holds(x)).into())),
    op("Where", 9.., select),
    op("IsNaN", 9.., |node| classifies(node, |x| x.not_equal(x))),
    op("IsInf", 10.., is_inf),
    op("BitwiseAnd", 18.., |node| bitwise(node, |a, b| a.bit_and(b), |a, b| a & b)),
    op("BitwiseOr", 18.., |node| bitwise(node, |a, b| a.bit_or(b), |a, b| a | b)),
    op("BitwiseXor", 18.., |node| bitwise(node, |a, b| a.bit_xor(b), |a, b| a ^ b)),
    op("BitwiseNot", 18.., |node| unary(node, INTEGER, Array::bit_not)),
    op("BitShift", 11.., |node| {
        let shift = node
            .choice::<Pairwise>("direction", &[("LEFT", Array::shift_left), ("RIGHT", Array::shift_right)])?;
        let x = node.tensor(0, INTEGER)?;
        let amount = node.tensor(1, INTEGER)?;
        node.computes(move |frame| shift(&frame[x], &frame[amount]))
    }),
];

type Pairwise = fn(&Array, &Array) -> Result<Array>;

fn holds(flag: Number) -> bool {
    flag.to_int() != 0
}

fn relation(node: &mut Binder, types: Types, f: Pairwise, host: fn(&Number, &Number) -> bool) -> Bound {
    binary(node, types, f, move |a, b| Some(host(&a, &b).into()))
}

fn bitwise(node: &mut Binder, f: Pairwise, host: fn(i128, i128) -> i128) -> Bound {
    binary(node, INTEGER, f, move |a, b| Some(Number::Int(host(a.to_int(), b.to_int()))))
}

fn select(node: &mut Binder) -> Bound {
    let condition = node.tensor(0, BOOL)?;
    let dtype = node.dtype(1)?;
    let a = node.tensor(1, NATIVE)?;
    let b = node.tensor(2, NATIVE)?;
    let lowering = node.computes(move |frame| frame[a].keep_where(&frame[condition], &frame[b]))?;
    Ok(lowering.or_on_host(move |frame| {
        let operands = [condition, a, b].map(|operand| frame.host(operand));
        Tensor::zip(operands, dtype, |[condition, a, b]| Some(if holds(condition) { a } else { b }))
    }))
}

/// Tests floats of any width.
fn classifies(node: &mut Binder, test: impl Fn(&Array) -> Result<Array> + 'static) -> Bound {
    let dtype = node.dtype(0)?;
    let native = if dtype.is_minifloat() { DType::F32 } else { dtype };
    unary(node, |dtype| dtype.is_float() || dtype.is_minifloat(), move |x| test(&x.decode(dtype, native)?))
}

fn is_inf(node: &mut Binder) -> Bound {
    let signs = (node.attr_or("detect_negative", true)?, node.attr_or("detect_positive", true)?);
    classifies(node, move |x| match signs {
        (true, true) => x.abs()?.equal(f64::INFINITY),
        (true, false) => x.equal(f64::NEG_INFINITY),
        (false, true) => x.equal(f64::INFINITY),
        (false, false) => Array::full(x.shape(), DType::Bool, false),
    })
}
