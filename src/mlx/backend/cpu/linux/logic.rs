//! Logic on booleans that are no part of a formula, where a way through floats would take longer.

use anyhow::Result;

use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::write;
use crate::ir::{DType, shape};
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::Buffer;
use crate::mlx::ops::parameters::Binary;

/// Below this many elements MLX's own loop is as quick.
const LEAST_SIZE: usize = 512;

/// The elements that are read at a time.
const BLOCK: usize = 4096;

fn combine(a: &Array, b: &Array, function: fn(bool, bool) -> bool) -> Option<Result<Array>> {
    let dims = shape::broadcast(a.shape(), b.shape()).ok()?;
    if shape::element_count(&dims).ok()? < LEAST_SIZE {
        return None;
    }
    // Any function of two booleans is an exclusive or of some of 1, `a`, `b` and `a & b`.
    let constant = u8::from(function(false, false));
    let of_a = u8::from(function(true, false)) ^ constant;
    let of_b = u8::from(function(false, true)) ^ constant;
    let of_both = u8::from(function(true, true)) ^ constant ^ of_a ^ of_b;
    let apply = move |(&a, &b): (&u8, &u8)| {
        let a = a.min(1);
        let b = b.min(1);
        constant ^ (a & of_a) ^ (b & of_b) ^ (a & b & of_both)
    };
    Some(Array::on_cpu_strided(&[a, b], &dims.clone(), DType::Bool, Buffer::Fresh, move |inputs, output| {
        let [a, b] = [0, 1].map(|at| View::<u8>::of(&inputs[at]).broadcast(&dims).merged());
        for_each_part(output.elements(), BLOCK, BLOCK / 4, |first, results| {
            let mut scratch_a = Vec::new();
            let mut scratch_b = Vec::new();
            for (block, results) in (first..).zip(results.chunks_mut(BLOCK)) {
                let a = a.run(block * BLOCK, results.len(), &mut scratch_a);
                let b = b.run(block * BLOCK, results.len(), &mut scratch_b);
                vectorized!(write(results, a.iter().zip(b).map(apply)));
            }
        });
    }))
}

pub fn not(x: &Array) -> Option<Result<Array>> {
    combine(x, x, |x, _| !x)
}

pub fn binary(function: Binary, a: &Array, b: &Array) -> Option<Result<Array>> {
    match function {
        Binary::And => combine(a, b, |a, b| a && b),
        Binary::Or => combine(a, b, |a, b| a || b),
        Binary::Equal => combine(a, b, |a, b| a == b),
        Binary::NotEqual => combine(a, b, |a, b| a != b),
        _ => None,
    }
}
