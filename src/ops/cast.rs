//! Conversions between element types.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[op("Cast", 6.., cast).limits("Not to or from strings")];

fn cast(node: &mut Binder) -> Bound {
    let (x, from, to) = (node.tensor(0, NATIVE)?, node.dtype(0)?, node.attr::<DType>("to")?);
    ensure!(NATIVE(to), "{to} is not supported");
    node.ignore_attr("saturate");
    node.ignore_attr("round_mode");
    let build = move |frame: &Frame| frame[x].cast(to);
    let lowering = if from == to { node.views(x, build) } else { node.computes(build) }?;
    // What a float out of an integer's range becomes is up to the device.
    let (least, most) = to.extremes();
    let defined = move |x: &Number| {
        !from.is_float() || !to.is_int() || (least.to_f64()..most.to_f64()).contains(&x.to_f64())
    };
    Ok(lowering.or_on_host(move |frame| Tensor::zip([frame.host(x)], to, |[x]| Some(x).filter(defined))))
}
