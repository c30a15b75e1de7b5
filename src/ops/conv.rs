//! Convolutions.

use super::prelude::*;
use super::window::{Geometry, channels_first, channels_last};

pub const OPERATORS: &[Operator] = &[op("Conv", 1.., conv)];

fn conv(node: &mut Binder) -> Bound {
    let (x, weights, bias) =
        (node.tensor(0, FLOAT)?, node.tensor(1, FLOAT)?, node.optional_tensor(2, FLOAT)?);
    let weights = node.prepared(weights, "channels last", channels_last);
    let (geometry, groups) = (Geometry::new(node)?, node.attr_or("group", 1)?);
    node.computes(move |frame| {
        let (x, weights) = (&frame[x], &frame[weights]);
        let windows = geometry.windows(x, &weights.shape()[1..weights.rank() - 1])?;
        let y = channels_last(x)?.conv(weights, &windows, groups)?;
        ensure!(
            frame.get(bias).is_none_or(|bias| bias.shape() == &weights.shape()[..1]),
            "the bias is not one value per output"
        );
        channels_first(&y.affine(None, frame.get(bias))?)
    })
}
