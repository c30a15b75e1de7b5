//! ONNX Runtime's `Attention`, which also projects its input, and `MultiHeadAttention`.

use super::core::{Attention, Extent, Stage, scale_attribute};
use crate::mlx::fused;
use crate::ops::common::optional_pair;
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, positive};
use crate::ops::prelude::*;
use crate::ops::quant::int8_matmul::{RightOperand, to_float};
use crate::ops::quant::int8_weights::WeightInputs;
use crate::ops::quant::operand::QuantizedOperand;
use crate::ops::transformer::heads::{merge_heads, split_heads};
use crate::ops::transformer::kv_cache::{Write, write_rows};

pub const OPERATORS: &[Operator] = &[
    op("Attention", 1.., projecting_attention).domain(MICROSOFT).limits("No `do_rotary`"),
    op("QAttention", 1.., quantized_attention)
        .domain(MICROSOFT)
        .limits("No `do_rotary` or `past_present_share_buffer`"),
    op("MultiHeadAttention", 1.., multi_head_attention).domain(MICROSOFT).limits("No `cache_indirection`"),
];

/// What the two operators have in common, once the cache is updated.
#[derive(Clone, Copy)]
struct Scoring {
    padding: Option<Operand<Array>>,
    bias: Option<Operand<Array>>,
    /// What is added to the score of a padding key.
    filter: f32,
    scale: Option<f32>,
    is_causal: bool,
}

impl Scoring {
    fn bind(node: &mut Binder, padding: usize) -> Result<Self> {
        Ok(Self { bias: node.optional_tensor(5, UP_TO_FLOAT32)?, ..Self::without_bias(node, padding)? })
    }

    fn without_bias(node: &mut Binder, padding: usize) -> Result<Self> {
        Ok(Self {
            padding: node.optional_tensor(padding, INDEX)?,
            bias: None,
            filter: node.attr_or("mask_filter_value", -10000.0)?,
            scale: scale_attribute(node)?,
            is_causal: node.attr_or("unidirectional", false)?,
        })
    }

    /// Any of the forms of a padding mask, as floats to add to the scores.
    fn additive(&self, mask: &Array, q: &Array, Extent { first, keys }: Extent) -> Result<Array> {
        let [batch, _, queries, _] = q.dims()?;
        let kept = match *mask.shape() {
            // Where each entry's keys end, and perhaps where they start.
            [count] if [batch, 2 * batch, 3 * batch + 2].contains(&count) => {
                let bound = |start| mask.slice_axis(0, Span::new(start, batch))?.reshape(&[batch, 1, 1, 1]);
                let key = Array::iota(keys, mask.dtype())?;
                let early = key.less(bound(0)?)?;
                if count == 2 * batch { early.and(key.greater_equal(bound(batch)?)?)? } else { early }
            }
            [_, 1] => mask.unsqueeze(1)?.unsqueeze(1)?.broadcast_to(&[batch, 1, 1, keys])?,
            [_, length] if length == keys => mask.unsqueeze(1)?.unsqueeze(1)?,
            [_, _, length] if length == keys => mask.unsqueeze(1)?,
            [_, 1, _, _] => {
                mask.slice_axis(2, Span::new(first, queries))?.slice_axis(3, Span::new(0, keys))?
            }
            _ => bail!("the mask {mask} does not fit {batch} sequences of {keys} keys"),
        };
        let (least, _) = q.dtype().extremes();
        let filter =
            f64::from(self.filter).max(if q.dtype() == DType::F16 { -65504.0 } else { least.to_f64() });
        fused([&kept, &Array::scalar(q.dtype(), filter)?], |x| x[1].keep_where(&x[0].less_equal(0)?, 0))
    }

    fn apply(
        &self,
        frame: &Frame,
        [q, k, v]: [&Array; 3],
        extent: Extent,
        stage: Option<Stage>,
    ) -> Result<Vec<Array>> {
        let padding = frame.get(self.padding).map(|mask| self.additive(mask, q, extent)).transpose()?;
        let mask = match padding {
            Some(padding) => Some(padding.affine(None, frame.get(self.bias))?),
            None => frame.get(self.bias).cloned(),
        };
        let after = (self.is_causal && q.dim(2)? > 1).then_some(0);
        let attention = Attention { scale: self.scale, after, mask: mask.as_ref(), ..Attention::default() };
        let mut results = attention.apply([q, k, v], &vec![extent; q.dim(0)? as usize], stage)?;
        results[0] = merge_heads(&results[0])?;
        Ok(results)
    }
}

/// A cache with new rows on its last axis but one, and how many came before them. With `held`, the
/// cache has room for them after that many.
fn extended(past: Option<&Array>, new: &Array, held: Option<&Vec<i64>>) -> Result<(Array, i64)> {
    let Some(past) = past else { return Ok((new.clone(), 0)) };
    let capacity = past.dim(-2)?;
    let Some(held) = held else {
        return Ok((Array::concat(&[&past.slice_axis(-2, Span::new(0, capacity))?, new], -2)?, capacity));
    };
    let &[held @ 0..=0x7fff_ffff] = held.as_slice() else {
        bail!("past_sequence_length must be one number, zero or more")
    };
    past.note_rows_in_use(held + new.dim(-2)?, capacity);
    let write = Write { position: held, rows: Span::new(0, new.dim(-2)?) };
    Ok((write_rows(past, new, -2, &vec![write; past.dim(0)? as usize])?, held))
}

fn projecting_attention(node: &mut Binder) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let weights = node.tensor(1, UP_TO_FLOAT32)?;
    let bias = node.optional_tensor(2, UP_TO_FLOAT32)?;
    let past = node.optional_tensor(4, UP_TO_FLOAT32)?;
    let scoring = Scoring::bind(node, 3)?;
    let held = if node.attr_or("past_present_share_buffer", false)? { Some(node.ints(6)?) } else { None };
    node.ignore_input(6);
    attend_to_projection(node, scoring, past, held, move |frame| {
        let weights = &frame[weights];
        weights.dims::<2>()?;
        match frame.get(bias) {
            Some(bias) => frame[x].matmul_add(weights, bias, 1.0, 1.0),
            None => frame[x].matmul(weights),
        }
    })
}

fn quantized_attention(node: &mut Binder) -> Bound {
    let x = QuantizedOperand::new(node, 0, 6)?;
    let weights = RightOperand::bind(node, WeightInputs::unscaled(1, 7))?;
    let bias = node.tensor(2, UP_TO_FLOAT32)?;
    let x_scale = node.tensor(3, UP_TO_FLOAT32)?;
    let weight_scale = node.tensor(4, UP_TO_FLOAT32)?;
    let past = node.optional_tensor(8, UP_TO_FLOAT32)?;
    let scoring = Scoring::without_bias(node, 5)?;
    ensure!(!node.attr_or("past_present_share_buffer", false)?, "past_present_share_buffer is not supported");
    attend_to_projection(node, scoring, past, None, move |frame| {
        let bias = &frame[bias];
        let sums = weights.sums(frame, &x.rows(frame)?)?;
        to_float(&sums, [&frame[x_scale], &frame[weight_scale]], Some(bias))?.cast(bias.dtype())
    })
}

/// `project` gives the queries, keys and values side by side.
fn attend_to_projection(
    node: &mut Binder,
    scoring: Scoring,
    past: Option<Operand<Array>>,
    held: Option<Operand<Vec<i64>>>,
    project: impl Fn(&Frame) -> Result<Array> + 'static,
) -> Bound {
    let heads = positive(node, "num_heads")?;
    let widths: Option<Vec<i64>> = node.optional_attr("qkv_hidden_sizes")?;
    ensure!(!node.attr_or("do_rotary", false)?, "do_rotary is not supported");
    node.ignore_attr("rotary_embedding_dim");
    let has_cache = node.wants_output(1) || past.is_some();

    let lowering = node.computes(move |frame| {
        let all = project(frame)?;
        let width = all.dim(-1)?;
        let widths = widths.clone().unwrap_or(vec![width / 3; 3]);
        let fits = widths.len() == 3
            && widths.iter().all(|part| (1..width).contains(part))
            && widths.iter().sum::<i64>() == width;
        ensure!(fits, "the weights' {width} columns do not split into {widths:?}");
        let part = |index: usize| {
            split_heads(&all.slice_axis(-1, Span::new(widths[..index].iter().sum(), widths[index]))?, heads)
        };
        let q = part(0)?;
        let k = part(1)?;
        let v = part(2)?;
        if !has_cache {
            return scoring.apply(frame, [&q, &k, &v], Extent { first: 0, keys: k.dim(2)? }, None);
        }
        let new = Array::concat(&[&k.unsqueeze(0)?, &v.unsqueeze(0)?], 0)?;
        let (present, first) = extended(frame.get(past), &new, frame.get(held))?;
        let extent = Extent { first, keys: first + k.dim(2)? };
        let in_use = present.slice_axis(3, Span::new(0, extent.keys))?;
        let half = |index| in_use.slice_axis(0, Span::new(index, 1))?.reshape(&in_use.shape()[1..]);
        let y = scoring.apply(frame, [&q, &half(0)?, &half(1)?], extent, None)?.swap_remove(0);
        Ok(vec![y, present])
    })?;
    Ok(match past {
        Some(past) if held.is_some() => lowering.updating(past, 1),
        _ => lowering,
    })
}

/// The queries, keys and values by head, from any of the ways to pack them.
pub fn unpacked(
    q: &Array,
    k: Option<&Array>,
    v: Option<&Array>,
    bias: Option<&Array>,
    heads: i64,
) -> Result<[Array; 3]> {
    let member = |packed: &Array, index, count| {
        let [batch, length, _, _, size] = packed.dims()?;
        ensure!(
            packed.shape()[2..4] == [heads, count],
            "{packed} does not pack {count} parts of {heads} heads"
        );
        packed
            .slice_axis(3, Span::new(index, 1))?
            .reshape(&[batch, length, heads, size])?
            .transpose(&[0, 2, 1, 3])
    };
    // Keys and values that come by head are an earlier step's, and have their bias already.
    let (mut parts, biased) = match (k, v) {
        (None, None) => ([member(q, 0, 3)?, member(q, 1, 3)?, member(q, 2, 3)?], 3),
        (Some(packed), None) => ([split_heads(q, heads)?, member(packed, 0, 2)?, member(packed, 1, 2)?], 3),
        (Some(k), Some(v)) if k.rank() == 4 => ([split_heads(q, heads)?, k.clone(), v.clone()], 1),
        (Some(k), Some(v)) => ([split_heads(q, heads)?, split_heads(k, heads)?, split_heads(v, heads)?], 3),
        (None, Some(_)) => bail!("there are values but no keys"),
    };
    if let Some(bias) = bias {
        let width = heads * (2 * parts[0].dim(3)? + parts[2].dim(3)?);
        ensure!(bias.shape() == [width], "the bias {bias} does not have {width} elements");
        let mut start = 0;
        for part in &mut parts[..biased] {
            let size = part.dim(3)?;
            *part =
                part.add(bias.slice_axis(0, Span::new(start, heads * size))?.reshape(&[heads, 1, size])?)?;
            start += heads * size;
        }
    }
    Ok(parts)
}

fn multi_head_attention(node: &mut Binder) -> Bound {
    let q = node.tensor(0, UP_TO_FLOAT32)?;
    let bias = node.optional_tensor(3, UP_TO_FLOAT32)?;
    let k = node.optional_tensor(1, UP_TO_FLOAT32)?;
    let v = node.optional_tensor(2, UP_TO_FLOAT32)?;
    let scoring = Scoring::bind(node, 4)?;
    let heads = positive(node, "num_heads")?;
    let past = optional_pair(node, 6)?;
    let held = node.optional_ints(8)?;
    let stage = node.wants_output(3).then_some(Stage::Masked);

    let lowering = node.computes(move |frame| {
        let [q, k, v] = unpacked(&frame[q], frame.get(k), frame.get(v), frame.get(bias), heads)?;
        let (keys, first) = extended(past.map(|[keys, _]| &frame[keys]), &k, frame.get(held))?;
        let (values, _) = extended(past.map(|[_, values]| &frame[values]), &v, frame.get(held))?;
        let extent = Extent { first, keys: first + k.dim(2)? };
        let in_use = |cache: &Array| cache.slice_axis(2, Span::new(0, extent.keys));
        let mut results = scoring.apply(frame, [&q, &in_use(&keys)?, &in_use(&values)?], extent, stage)?;
        results.splice(1..1, [keys, values]);
        Ok(results)
    })?;
    Ok(match past {
        Some([keys, values]) if held.is_some() => lowering.updating(keys, 1).updating(values, 2),
        _ => lowering,
    })
}
