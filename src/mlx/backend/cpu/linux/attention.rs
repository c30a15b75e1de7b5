//! Attention that holds the scores of only a few queries at a time.

use std::borrow::Cow;

use anyhow::Result;
use rayon::prelude::*;
use rten_gemm::GemmInputB;
use rten_simd::SimdOp;
use rten_vecmath::Softmax;

use super::matmul::dense_matrix;
use super::matmul::{TILE_ROWS, multiply, pack};
use super::threads::{Scattered, vectorized};
use super::view::View;
use super::{fit_float32, floats, reserve, write};
use crate::ir::{DType, shape};
use crate::mlx::backend::cpu::primitive::Input;
use crate::mlx::{Array, Mask};

/// A mask as the kernel reads it, broadcast to the scores.
enum Masking<'a> {
    None,
    /// How many keys the first query sees.
    Causal(usize),
    Keep(View<'a, u8>),
    Add(View<'a, f32>),
}

impl Masking<'_> {
    /// Turns the scores of a `[batch entry, head, query]` into weights.
    fn weigh(&self, index: [usize; 3], mut scores: &mut [f32]) {
        let len = scores.len();
        match self {
            Self::None => {}
            Self::Causal(seen) => {
                let hidden;
                (scores, hidden) = scores.split_at_mut(seen + index[2]);
                hidden.fill(0.0);
            }
            // As in MLX, a query that sees nothing weighs all keys alike.
            Self::Keep(mask) => vectorized!({
                for (score, &keep) in scores.iter_mut().zip(mask.at(&index).run(0, len, &mut Vec::new())) {
                    *score = if keep != 0 { *score } else { f32::MIN };
                }
            }),
            Self::Add(mask) => vectorized!({
                for (score, term) in scores.iter_mut().zip(mask.at(&index).run(0, len, &mut Vec::new())) {
                    *score += term;
                }
            }),
        }
        Softmax::new_mut(scores).dispatch();
    }
}

/// Writes `[batch, queries, heads, size]`.
fn run(inputs: &[Input], scale: f32, masking: &Masking, results: &Scattered) {
    let [q, k, v] = [0, 1, 2].map(|index| View::<f32>::of(&inputs[index]));
    let [batch, heads, queries] = [0, 1, 2].map(|axis| inputs[0].dims[axis] as usize);
    let [key_heads, length, size] = [1, 2, 3].map(|axis| inputs[2].dims[axis] as usize);
    let sharing = heads / key_heads;
    let tiles = queries.div_ceil(TILE_ROWS);
    (0..batch * key_heads).into_par_iter().for_each(|task| {
        let entry = task / key_heads;
        let key_head = task % key_heads;
        let k = k.at(&[entry, key_head]);
        let v = v.at(&[entry, key_head]);
        let [mut room_k, mut room_v] = <[Cow<[f32]>; 2]>::default();
        let k = k.matrix(&mut room_k);
        let matrices = [k.transposed(), v.matrix(&mut room_v)];
        // A lone query reads the keys and values where they are.
        let packed = (queries > 1).then(|| matrices.map(pack));
        let [k, v] = match &packed {
            Some(packed) => packed.each_ref().map(GemmInputB::Packed),
            None => matrices.map(GemmInputB::Unpacked),
        };
        (0..sharing * tiles).into_par_iter().for_each_init(
            <[Vec<f32>; 2]>::default,
            |[scores, mixed], task| {
                let head = key_head * sharing + task / tiles;
                let first = task % tiles * TILE_ROWS;
                let q = q.at(&[entry, head]);
                let mut room = Cow::default();
                let q = q.matrix(&mut room);
                let scores = multiply(scores, q.slice(first..queries.min(first + TILE_ROWS)), k, scale);
                for (query, scores) in (first..).zip(scores.chunks_mut(length)) {
                    masking.weigh([entry, head, query], scores);
                }
                for (query, row) in
                    (first..).zip(multiply(mixed, dense_matrix(scores, length), v, 1.0).chunks(size))
                {
                    // SAFETY: one task has each query of each head.
                    let run = unsafe { results.run(((entry * queries + query) * heads + head) * size, size) };
                    write(run, row.iter().copied());
                }
            },
        );
    });
}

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
        || sinks.is_some()
        || !array.is_none_or(is_usable)
        || is_causal && queries > length
    {
        return None;
    }
    let keeps = array.map(|array| array.dtype() == DType::Bool);
    let kernel = move |inputs: &[Input], results: &mut _| {
        let masking = match keeps {
            Some(true) => Masking::Keep(View::of(&inputs[3]).broadcast(&scores)),
            Some(false) => Masking::Add(View::of(&inputs[3]).broadcast(&scores)),
            None if is_causal => Masking::Causal((length - queries + 1) as usize),
            None => Masking::None,
        };
        run(inputs, scale, &masking, &Scattered::new(results));
    };
    // Models join the heads next, which in this layout moves nothing.
    Some(Array::in_float32([q, k, v, array.unwrap_or(q)], |operands| {
        // One thread's scores, its packed keys and values, and a copy of its queries.
        reserve((length * (TILE_ROWS as i64 + size + value_size) + queries * size) as usize)?;
        if queries == 1 {
            return floats(&operands, &[batch, heads, 1, value_size], kernel);
        }
        floats(&operands, &[batch, queries, heads, value_size], kernel)?.transpose(&[0, 2, 1, 3])
    }))
}
