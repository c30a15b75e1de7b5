//! The standard's `Attention`.

use super::core::{Attention, Extent, Stage};
use crate::ops::common::UP_TO_FLOAT32;
use crate::ops::common::optional_pair;
use crate::ops::prelude::*;
use crate::ops::transformer::heads::{merge_heads, split_heads};

pub const OPERATORS: &[Operator] =
    &[op("Attention", 23.., attention).limits("Not float64; the softmax is always in float32")];

fn attention(node: &mut Binder) -> Bound {
    let q = node.tensor(0, UP_TO_FLOAT32)?;
    let k = node.tensor(1, UP_TO_FLOAT32)?;
    let v = node.tensor(2, UP_TO_FLOAT32)?;
    let mask = node.optional_tensor(3, NATIVE)?;
    let past = optional_pair(node, 4)?;
    let lengths = node.optional_ints(6)?;
    ensure!(past.is_none() || lengths.is_none(), "nonpad_kv_seqlen cannot be combined with a past");
    let heads = node.attr_or("q_num_heads", 0)?;
    let key_heads = node.attr_or("kv_num_heads", 0)?;
    let scale = node.optional_attr("scale")?;
    let softcap = node.attr_or("softcap", 0f32)?.max(0.0);
    let mut window = |name| {
        let size = node.attr_or(name, -1i64)?;
        ensure!(size >= -1, "{name} = {size} is out of range");
        Ok(Some(size).filter(|&size| size >= 0))
    };
    let before = window("left_window_size")?;
    let after = window("right_window_size")?;
    let after = if node.attr_or("is_causal", false)? { Some(0) } else { after };
    let stages = [Stage::Scaled, Stage::Capped, Stage::Masked, Stage::Weights];
    let stage = stages.get(node.attr_or("qk_matmul_output_mode", 0i64)? as usize);
    let stage = *stage.context("qk_matmul_output_mode is out of range")?;
    let stage = if node.wants_output(3) { Some(stage) } else { None };
    node.ignore_attr("softmax_precision");

    node.computes(move |frame| {
        let is_split = frame[q].rank() == 4;
        let by_head = |x: &Array, heads| {
            if is_split { x.dims::<4>().map(|_| x.clone()) } else { split_heads(x, heads) }
        };
        let q = by_head(&frame[q], heads)?;
        let mut k = by_head(&frame[k], key_heads)?;
        let mut v = by_head(&frame[v], key_heads)?;
        let mut first = 0;
        if let Some([keys, values]) = past {
            first = frame[keys].dim(2)?;
            k = Array::concat(&[&frame[keys], &k], 2)?;
            v = Array::concat(&[&frame[values], &v], 2)?;
        }
        let [batch, _, queries, _] = q.dims()?;
        let length = k.dim(2)?;
        let additive =
            |mask: &Array| if mask.dtype() == DType::Bool { Ok(mask.clone()) } else { mask.cast(q.dtype()) };
        let mask = frame.get(mask).map(|mask| additive(&mask.with_rank(4)?)).transpose()?;
        // A short mask hides the keys past its end.
        let covered = mask.as_ref().map_or(Ok(length), |mask| mask.dim(3))?;
        ensure!(covered <= length, "the mask covers {covered} keys, but there are {length}");
        let extent = |&keys: &i64| {
            ensure!((0..=length).contains(&keys), "nonpad_kv_seqlen {keys} is outside [0, {length}]");
            Ok(Extent { first: keys - queries, keys: keys.min(covered) })
        };
        let extents = match frame.get(lengths) {
            Some(lengths) => lengths.iter().map(extent).try_collect()?,
            None => vec![Extent { first, keys: covered }; batch as usize],
        };
        if lengths.is_some() && stage.is_none() {
            let rows_in_use = extents.iter().map(|extent| extent.keys).max().unwrap_or(0);
            k.note_rows_in_use(rows_in_use, length);
            v.note_rows_in_use(rows_in_use, length);
        }
        let attention = Attention {
            scale,
            softcap,
            before,
            after,
            mask: mask.as_ref(),
            may_hide_all: mask.is_some(),
            sinks: None,
        };
        let mut results = attention.apply([&q, &k, &v.cast(q.dtype())?], &extents, stage)?;
        let y = if is_split { results[0].clone() } else { merge_heads(&results[0])? };
        results.splice(..1, [y, k, v]);
        Ok(results)
    })
}
