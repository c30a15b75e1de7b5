//! Elementwise arithmetic.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Add", 7.., |node| arithmetic(node, |a, b| a.add(b), i128::checked_add, |a, b| a + b)),
    op("Sub", 7.., |node| arithmetic(node, |a, b| a.sub(b), i128::checked_sub, |a, b| a - b)),
    op("Mul", 7.., |node| arithmetic(node, |a, b| a.mul(b), i128::checked_mul, |a, b| a * b)),
    op("Div", 7.., |node| arithmetic(node, |a, b| a.div(b), i128::checked_div, |a, b| a / b)),
    op("Pow", 7.., pow),
    op("Sqrt", 6.., |node| unary_or_on_host(node, FLOAT, Array::sqrt, |x| x.to_f64().sqrt().into())),
    op("Erf", 9.., |node| unary(node, FLOAT, Array::erf)),
];

pub fn unary(node: &mut Binder, types: Types, f: impl Fn(&Array) -> Result<Array> + 'static) -> Bound {
    let x = node.tensor(0, types)?;
    node.computes(move |frame| f(&frame[x]))
}

/// [`unary`] for operators that shape arithmetic uses.
pub fn unary_or_on_host(
    node: &mut Binder,
    types: Types,
    f: fn(&Array) -> Result<Array>,
    host: fn(Number) -> Number,
) -> Bound {
    let (x, dtype) = (node.tensor(0, types)?, node.output_dtype(0)?);
    let lowering = node.computes(move |frame| f(&frame[x]))?;
    Ok(lowering.or_on_host(move |frame| Tensor::zip([frame.host(x)], dtype, |[x]| Some(host(x)))))
}

/// A broadcasting operator that the host can evaluate too, unless `host` gives `None`.
pub fn binary(
    node: &mut Binder,
    types: Types,
    f: impl Fn(&Array, &Array) -> Result<Array> + 'static,
    host: impl Fn(Number, Number) -> Option<Number> + 'static,
) -> Bound {
    let (a, b, dtype) = (node.tensor(0, types)?, node.tensor(1, types)?, node.output_dtype(0)?);
    let lowering = node.computes(move |frame| f(&frame[a], &frame[b]))?;
    Ok(lowering
        .or_on_host(move |frame| Tensor::zip([frame.host(a), frame.host(b)], dtype, |[a, b]| host(a, b))))
}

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
        let (base, exponent) = (&frame[base], &frame[exponent]);
        if base.dtype().is_float() {
            let wide = if base.dtype() == exponent.dtype() { base.clone() } else { base.widen()? };
            return wide.pow(exponent.cast(wide.dtype())?);
        }
        let whole = base.pow(exponent.cast(base.dtype())?)?;
        if exponent.dtype().is_int() {
            return Ok(whole);
        }
        // Whole exponents stay exact, even where the device has no float64.
        let float = Array::widest_float();
        let fractional = base.cast(float)?.pow(exponent.cast(float)?)?.cast(base.dtype())?;
        whole.keep_where(&exponent.floor()?.equal(exponent)?, fractional)
    })
}
