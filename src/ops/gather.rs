//! Reading elements by index.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[op("Gather", 1.., gather)];

fn gather(node: &mut Binder) -> Bound {
    let (data, axis) = (node.tensor(0, ANY)?, node.attr_or("axis", 0)?);
    let indices = node.tensor(1, INDEX)?;
    let lowering = node.computes(move |frame| frame[data].take(&frame[indices], axis))?;
    Ok(lowering.or_on_host(move |frame| frame.host(data).take(frame.host(indices), axis).ok()))
}
