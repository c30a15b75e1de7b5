//! `PackedMultiHeadAttention`, whose sequences follow one another without padding.

use super::core::{Attention, Extent, scale_attribute};
use super::multi_head::unpacked;
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, optional_pair, positive, runs};
use crate::ops::prelude::*;
use crate::ops::transformer::heads::merge_heads;

pub const OPERATORS: &[Operator] = &[op("PackedMultiHeadAttention", 1.., packed_attention).domain(MICROSOFT)];

/// The length of each sequence, from where each starts and the last ends.
pub fn sequence_lengths(bounds: &[i64], tokens: i64) -> Result<Vec<i64>> {
    let fits = bounds.first() == Some(&0) && bounds.last() == Some(&tokens) && bounds.is_sorted();
    ensure!(fits, "the cumulative sequence lengths do not rise from 0 to the {tokens} tokens");
    Ok(bounds.iter().tuple_windows().map(|(start, end)| end - start).collect())
}

fn packed_attention(node: &mut Binder) -> Bound {
    let q = node.tensor(0, UP_TO_FLOAT32)?;
    let key_and_value = optional_pair(node, 1)?;
    let bias = node.optional_tensor(3, UP_TO_FLOAT32)?;
    // Padding is on the right, so the lengths say all that the tokens' offsets do.
    node.ignore_input(4);
    let bounds = node.ints(5)?;
    let score_bias = node.optional_tensor(6, UP_TO_FLOAT32)?;
    let heads = positive(node, "num_heads")?;
    let scale = scale_attribute(node)?;
    node.ignore_attr("mask_filter_value");

    node.computes(move |frame| {
        let lengths = sequence_lengths(&frame[bounds], frame[q].dim(0)?)?;
        let batch = lengths.len() as i64;
        let score_bias = frame.get(score_bias);
        if let Some(score_bias) = score_bias {
            let [entries, _, rows, columns] = score_bias.dims()?;
            let fits =
                [1, batch].contains(&entries) && lengths.iter().all(|&length| length <= rows.min(columns));
            ensure!(fits, "the attention bias {score_bias} does not cover {batch} sequences");
        }
        // Neighbours of one length go together, as a batch.
        let attend = |length: i64, entry: i64, entries: i64, start: i64| {
            let batched = |x: Operand<Array>| {
                let rows = frame[x].slice_axis(0, Span::new(start, entries * length))?;
                rows.reshape(&[&[entries, length], &rows.shape()[1..]].concat())
            };
            let k = key_and_value.map(|[k, _]| batched(k)).transpose()?;
            let v = key_and_value.map(|[_, v]| batched(v)).transpose()?;
            let [q, k, v] = unpacked(&batched(q)?, k.as_ref(), v.as_ref(), frame.get(bias), heads)?;
            let corner = |all: &Array| {
                let ours = if all.dim(0)? == 1 {
                    all.clone()
                } else {
                    all.slice_axis(0, Span::new(entry, entries))?
                };
                ours.slice_axis(2, Span::new(0, length))
            };
            let mask = score_bias.map(corner).transpose()?;
            let attention = Attention { scale, mask: mask.as_ref(), ..Attention::default() };
            let extents = vec![Extent { first: 0, keys: length }; entries as usize];
            let y = merge_heads(&attention.apply([&q, &k, &v], &extents, None)?[0])?;
            y.reshape(&[entries * length, y.dim(2)?])
        };
        let mut results = Vec::new();
        for (&length, entry, entries) in runs(&lengths) {
            results.push(attend(length, entry, entries, frame[bounds][entry as usize])?);
        }
        if results.is_empty() {
            return attend(0, 0, 0, 0);
        }
        Array::concat(&results.iter().collect_vec(), 0)
    })
}
