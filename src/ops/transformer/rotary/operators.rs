//! The two `RotaryEmbedding` operators.

use super::rotation::{Positions, Rotation};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32};
use crate::ops::prelude::*;
use crate::ops::transformer::heads::{merge_heads, split_heads};

pub const OPERATORS: &[Operator] = &[
    op("RotaryEmbedding", 23.., |node| rotary_embedding(node, 1, 3)).limits("Not float64"),
    op("RotaryEmbedding", 1.., microsoft).domain(MICROSOFT).limits("`scale` must be 1"),
];

fn microsoft(node: &mut Binder) -> Bound {
    ensure!(node.attr_or("scale", 1.0)? == 1.0, "a scale other than 1 is not supported");
    // It only lets a sequence be longer than the tables, and each position is checked in any case.
    node.ignore_attr("is_packed_batching");
    rotary_embedding(node, 2, 1)
}

fn rotary_embedding(node: &mut Binder, tables: usize, positions: usize) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let positions = node.optional_tensor(positions, INDEX)?;
    let heads = node.attr_or("num_heads", 0)?;
    let width = node.attr_or("rotary_embedding_dim", 0)?;
    let interleaved = node.attr_or("interleaved", false)?;
    let rotation = Rotation::bind(node, tables, interleaved)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let by_head = match (x.rank(), heads) {
            (4, _) => x.clone(),
            (_, 0) => split_heads(x, x.dim(-1)? / rotation.width(frame)?.max(1))?,
            _ => split_heads(x, heads)?,
        };
        let width = if width == 0 { by_head.dim(3)? } else { width };
        let positions = frame.get(positions).map(|given| match given.rank() {
            0 | 1 => Positions::After(given),
            _ => Positions::Each(given),
        });
        let y = rotation.apply(frame, &by_head, width, positions)?;
        if x.rank() == 4 { Ok(y) } else { merge_heads(&y) }
    })
}
