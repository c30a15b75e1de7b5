//! Conversions between element types.

use crate::ir::minifloat::{Direction, Rounding};
use crate::mlx::fused;
use crate::ops::common::{REWRITTEN, unary};
use crate::ops::prelude::*;

const LIMITS: &str =
    "No strings or float6. A float outside an integer type's range becomes what the device makes of it";

pub const OPERATORS: &[Operator] = &[
    op("Cast", 6.., |node| {
        let to = node.attr("to")?;
        cast(node, to)
    })
    .limits(LIMITS),
    op("CastLike", 15.., |node| {
        node.ignore_input(1);
        cast(node, node.dtype(1)?)
    })
    .limits(LIMITS),
    op("BitCast", 26.., bit_cast).limits("No complex types"),
    op("Saturate", 1.., |node| unary(node, FLOAT, saturate)).domain(REWRITTEN),
];

/// A cast to float16 in which finite values stay finite.
fn saturate(x: &Array) -> Result<Array> {
    fused([x], |x| {
        let is_finite = x[0].sub(&x[0])?.equal(0)?;
        x[0].maximum(-65504)?.minimum(65504)?.keep_where(&is_finite, &x[0])?.cast(DType::F16)
    })
}

fn cast(node: &mut Binder, to: DType) -> Bound {
    let x = node.tensor(0, ANY)?;
    let from = node.dtype(0)?;
    let directions = [("up", Direction::Up), ("down", Direction::Down), ("nearest", Direction::Nearest)];
    let rounding = Rounding {
        saturate: node.attr_or("saturate", true)?,
        direction: node.choice("round_mode", &directions)?,
    };
    if from == to {
        let lowering = node.views(x, move |frame| Ok(frame[x].clone()))?;
        return Ok(lowering.or_on_host(move |frame| Some(frame.host(x).clone())));
    }
    if !NATIVE(to) {
        let between = if from.is_minifloat() { DType::F32 } else { from.carrier() };
        return node.computes(move |frame| frame[x].decode(from, between)?.encode(to, rounding));
    }
    let lowering = node.computes(move |frame| frame[x].decode(from, to))?;
    if from.is_minifloat() {
        return Ok(lowering);
    }
    let (least, most) = to.extremes();
    let convert = move |x: Number| match x {
        // The device goes through float32, and so rounds twice.
        Number::Int(int) if to.is_half() => Some((int as f32).into()),
        Number::Float(float) if to.is_half() => Some((float as f32).into()),
        // What a float out of an integer's range becomes is up to the device.
        Number::Float(float) if to.is_int() && !(least.to_f64()..most.to_f64()).contains(&float) => None,
        _ => Some(x),
    };
    Ok(lowering.or_on_host(move |frame| Tensor::zip([frame.host(x)], to, |[x]| convert(x))))
}

fn bit_cast(node: &mut Binder) -> Bound {
    let x = node.tensor(0, ANY)?;
    let from = node.dtype(0)?;
    let to = node.attr::<DType>("to")?;
    ensure!(from.bits() == to.bits(), "{from} and {to} differ in width");
    match to {
        // MLX's booleans must be 0 or 1.
        DType::Bool => node.computes(move |frame| frame[x].cast(to)),
        _ if to.bits() < 8 => node.computes(move |frame| frame[x].low_bits(to)),
        _ => node.views(x, move |frame| frame[x].bitcast(to)),
    }
}
