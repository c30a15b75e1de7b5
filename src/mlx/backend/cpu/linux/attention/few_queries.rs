//! Attention for a decoder's step, where the keys fill the vectors and all of a query's scores are held.

use std::borrow::Cow;

use rayon::prelude::*;
use rten_gemm::GemmInputB;
use rten_simd::SimdOp;
use rten_vecmath::Softmax;

use super::operands::{Attention, Masking};
use crate::mlx::backend::cpu::linux::matmul::{dense_matrix, multiply};
use crate::mlx::backend::cpu::linux::reduce::largest;
use crate::mlx::backend::cpu::linux::threads::vectorized;
use crate::mlx::backend::cpu::linux::write;

/// Turns the scores of a `[batch entry, head, query]` into weights.
fn weigh(masking: &Masking, index: [usize; 3], sink: Option<f32>, mut scores: &mut [f32]) {
    let len = scores.len();
    match masking {
        Masking::None => {}
        Masking::Causal(seen) => {
            let hidden;
            (scores, hidden) = scores.split_at_mut(seen + index[2]);
            hidden.fill(0.0);
        }
        Masking::Keep(mask) => vectorized!({
            for (score, &keep) in scores.iter_mut().zip(mask.at(&index).run(0, len, &mut Vec::new())) {
                *score = Masking::kept(*score, keep);
            }
        }),
        Masking::Add(mask) => vectorized!({
            for (score, term) in scores.iter_mut().zip(mask.at(&index).run(0, len, &mut Vec::new())) {
                *score += term;
            }
        }),
    }
    match sink {
        Some(sink) => softmax_beside(sink, scores),
        None => _ = Softmax::new_mut(scores).dispatch(),
    }
}

/// The softmax of `scores` and one more, whose own weight is left out.
fn softmax_beside(sink: f32, scores: &mut [f32]) {
    let peak = largest(scores);
    let beside_peak = (sink - peak).exp();
    if beside_peak == f32::INFINITY {
        return scores.fill(0.0);
    }
    let weights = Softmax::new_mut(scores).dispatch();
    if beside_peak != 0.0 {
        let share = (1.0 + beside_peak * largest(weights)).recip();
        vectorized!(weights.iter_mut().for_each(|weight| *weight *= share));
    }
}

pub fn run(attention: &Attention) {
    let &Attention { batch, heads, sharing, length, value_size, scale, .. } = attention;
    (0..batch * heads).into_par_iter().for_each_init(<[Vec<f32>; 2]>::default, |[scores, mixed], task| {
        let entry = task / heads;
        let head = task % heads;
        let q = attention.q.at(&[entry, head]);
        let k = attention.k.at(&[entry, head / sharing]);
        let v = attention.v.at(&[entry, head / sharing]);
        let [mut room_q, mut room_k, mut room_v] = <[Cow<[f32]>; 3]>::default();
        let keys = GemmInputB::Unpacked(k.matrix(&mut room_k).transposed());
        let values = GemmInputB::Unpacked(v.matrix(&mut room_v));
        let scores = multiply(scores, q.matrix(&mut room_q), keys, scale);
        for (query, scores) in scores.chunks_mut(length).enumerate() {
            weigh(&attention.masking, [entry, head, query], attention.sink(head), scores);
        }
        let mixed = multiply(mixed, dense_matrix(scores, length), values, 1.0);
        for (query, row) in mixed.chunks(value_size).enumerate() {
            // SAFETY: one task has each head.
            write(unsafe { attention.result([entry, head, query]) }, row.iter().copied());
        }
    });
}
