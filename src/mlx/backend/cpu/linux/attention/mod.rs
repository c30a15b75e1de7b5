//! Attention that holds the scores of only a few queries at a time.

mod few_queries;
mod many_queries;
mod operands;

use anyhow::Result;

use self::operands::{Attention, Masking};
use super::threads::Scattered;
use super::view::View;
use super::{fit_float32, floats, reserve};
use crate::ir::{DType, shape};
use crate::mlx::backend::cpu::primitive::Input;
use crate::mlx::{Array, Mask};

/// With this many queries for each head of keys, it pays to fill the vectors with them.
const MANY_QUERIES: i64 = 8;

pub fn attend(
    [q, k, v]: [&Array; 3],
    scale: f32,
    mask: Mask,
    sinks: Option<&Array>,
) -> Option<Result<Array>> {
    let [batch, heads, queries, size] = q.dims().ok()?;
    let [_, key_heads, length, value_size] = v.dims().ok()?;
    let scores = [batch, heads, queries, length];
    let (array, is_causal) = match mask {
        Mask::Array(array) => (Some(array), false),
        _ => (None, matches!(mask, Mask::Causal)),
    };
    let is_usable = |mask: &Array| {
        (mask.dtype() == DType::Bool || fit_float32([mask]))
            && shape::broadcast(&scores, mask.shape()).is_ok_and(|dims| *dims == scores)
    };
    let fits =
        k.shape() == [batch, key_heads, length, size] && v.shape()[0] == batch && heads % key_heads == 0;
    if !fits
        || !fit_float32([q, k, v])
        || sinks.is_some_and(|sinks| sinks.shape() != [heads] || !fit_float32([sinks]))
        || !array.is_none_or(is_usable)
        || is_causal && queries > length
    {
        return None;
    }
    let keeps = array.map(|array| array.dtype() == DType::Bool);
    let has_sinks = sinks.is_some();
    let has_many_queries = heads / key_heads * queries >= MANY_QUERIES;
    let kernel = move |inputs: &[Input], results: &mut _| {
        let masking = match keeps {
            Some(true) => Masking::Keep(View::of(&inputs[3]).broadcast(&scores)),
            Some(false) => Masking::Add(View::of(&inputs[3]).broadcast(&scores)),
            None if is_causal => Masking::Causal((length - queries + 1) as usize),
            None => Masking::None,
        };
        let sinks = has_sinks.then(|| View::of(&inputs[4]).into_dense());
        let attention = Attention {
            q: View::of(&inputs[0]),
            k: View::of(&inputs[1]),
            v: View::of(&inputs[2]),
            batch: batch as usize,
            heads: heads as usize,
            sharing: (heads / key_heads) as usize,
            queries: queries as usize,
            length: length as usize,
            size: size as usize,
            value_size: value_size as usize,
            scale,
            masking,
            sinks: sinks.as_deref(),
            results: Scattered::new(results),
        };
        if has_many_queries {
            many_queries::run(&attention);
        } else {
            few_queries::run(&attention);
        }
    };
    // Models join the heads next, which in this layout moves nothing.
    Some(Array::in_float32([q, k, v, array.unwrap_or(q), sinks.unwrap_or(q)], |operands| {
        if !has_many_queries {
            // One thread's scores.
            reserve((length * queries) as usize)?;
        }
        if queries == 1 {
            return floats(&operands, &[batch, heads, 1, value_size], kernel);
        }
        floats(&operands, &[batch, queries, heads, value_size], kernel)?.transpose(&[0, 2, 1, 3])
    }))
}
