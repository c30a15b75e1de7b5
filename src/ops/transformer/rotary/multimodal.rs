//! `MRotaryEmbedding`, where a token has a position in time, one in height and one in width.

use super::rotation::{Positions, Rotation};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32};
use crate::ops::prelude::*;
use crate::ops::transformer::heads::{merge_heads, split_heads};

pub const OPERATORS: &[Operator] =
    &[op("MRotaryEmbedding", 1.., multimodal_rotary_embedding).domain(MICROSOFT)];

/// Which of a token's three positions turns a pair.
fn axis_of(pair: i64, [time, height, width]: [i64; 3], alternates: bool) -> i64 {
    if !alternates {
        return i64::from(pair >= time) + i64::from(pair >= time + height);
    }
    match pair % 3 {
        1 if pair < 3 * height => 1,
        2 if pair < 3 * width => 2,
        _ => 0,
    }
}

fn multimodal_rotary_embedding(node: &mut Binder) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let positions = node.tensor(1, INDEX)?;
    let heads = node.attr_or("num_heads", 0)?;
    let width = node.attr_or("rotary_embedding_dim", 0)?;
    let interleaved = node.attr_or("interleaved", false)?;
    let rotation = Rotation::bind(node, 2, interleaved)?;
    let sections = <[i64; 3]>::try_from(node.attr::<Vec<i64>>("mrope_section")?).ok();
    let sections = sections
        .filter(|sections| sections.iter().all(|size| (0..=i32::MAX.into()).contains(size)))
        .context("mrope_section is not three sizes")?;
    let alternates = node.attr_or("mrope_layout", false)?;
    let scale = node.attr_or("scale", 1f32)?;
    // It only lets a sequence be longer than the tables, and each position is checked in any case.
    node.ignore_attr("is_packed_batching");

    node.computes(move |frame| {
        let x = &frame[x];
        let positions = &frame[positions];
        let by_head = match (x.rank(), heads) {
            (4, _) => x.clone(),
            (_, 0) => split_heads(x, x.dim(-1)? / rotation.width(frame)?.max(1))?,
            _ => split_heads(x, heads)?,
        };
        let [batch, _, length, size] = by_head.dims()?;
        let width = if width == 0 { size } else { width };
        let fits = 2 * sections.iter().sum::<i64>() == width && width <= size.min(rotation.width(frame)?);
        ensure!(
            fits,
            "mrope_section = {sections:?} and the tables do not rotate {width} elements in heads of {size}"
        );
        ensure!(
            positions.shape() == [3, batch, length],
            "the positions {positions} are not three for each token of {batch} sequences of {length}"
        );
        if x.size() == 0 {
            return Ok(x.clone());
        }
        // The three agree for text, which is then rotated as by any other model.
        let known =
            positions.is_on_host().then(|| positions.read_back()).transpose()?.map(|known| known.ints());
        let y = match known {
            Some(known) if scale == 1.0 && known.chunks(known.len() / 3).all_equal() => {
                let each =
                    Tensor::new(DType::I64, &[batch, length], known[..known.len() / 3].iter().copied())?;
                rotation.apply(frame, &by_head, width, Some(Positions::Each(&Array::from_tensor(&each)?)))?
            }
            _ => {
                let axes = Array::table(width / 2, |pair| axis_of(pair, sections, alternates))?;
                rotation.apply_by_axis(frame, &by_head, positions, &axes, scale)?
            }
        };
        if x.rank() == 4 { Ok(y) } else { merge_heads(&y) }
    })
}
