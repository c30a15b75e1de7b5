//! Searches in tables: sorted keys, and decision trees.

use std::mem::MaybeUninit;

use anyhow::Result;

use super::copy::dense_elements;
use super::threads::for_each_part;
use super::{reserve_copy, write};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Plain};
use crate::mlx::ops::parameters::DecisionTrees;
use crate::mlx::runtime::counters;

/// Keys that span no more than this get a table with an entry for each number between them.
const MOST_SPAN: u64 = 1 << 16;

/// So many trees are walked side by side, so that their loads overlap.
const ABREAST: usize = 8;

/// For each int64 element, the index of the first equal one of the ascending `keys`, or else their count.
pub fn find_keys(x: &Array, keys: &Array) -> Option<Result<Array>> {
    if [x.dtype(), keys.dtype()] != [DType::I64; 2] || keys.size() == 0 {
        return None;
    }
    let kernel = |inputs: &[Input], results: &mut [MaybeUninit<i32>]| {
        let [x, keys] = [0, 1].map(|at| dense_elements::<i64>(&inputs[at]));
        let missing = keys.len() as i32;
        let offset = |key: i64| key.wrapping_sub(keys[0]).cast_unsigned();
        let span = offset(keys[keys.len() - 1]);
        let mut table = Vec::new();
        if span < MOST_SPAN.min(16 * x.len() as u64) {
            table.resize(span as usize + 1, missing);
            keys.iter().zip(0..missing).rev().for_each(|(&key, at)| table[offset(key) as usize] = at);
        }
        let find = |&key: &i64| {
            if !table.is_empty() || offset(key) > span {
                return table.get(offset(key) as usize).copied().unwrap_or(missing);
            }
            let at = keys.partition_point(|&other| other < key);
            if keys[at] == key { at as i32 } else { missing }
        };
        for_each_part(results, 1, 8, |first, results| write(results, x[first..].iter().map(find)));
    };
    Some(reserve_copy(x).and_then(|()| {
        Array::on_cpu_strided(&[x, keys], x.shape(), DType::I32, Buffer::Fresh, move |inputs, output| {
            kernel(inputs, output.elements())
        })
    }))
}

fn write_leaves<T: Plain + PartialOrd>(inputs: &[Input], depth: usize, results: &mut [MaybeUninit<i32>]) {
    let [x, thresholds] = [0, 1].map(|at| dense_elements::<T>(&inputs[at]));
    let [links, roots] = [2, 3].map(|at| dense_elements::<i32>(&inputs[at]));
    let links = links.as_chunks::<4>().0;
    let features = inputs[0].dims[1] as usize;
    let next = |sample: &[T], at: i32| {
        let link = &links[at as usize];
        let value = sample[link[0] as usize];
        let threshold = thresholds[at as usize];
        let ordered = i32::from(value < threshold) * DecisionTrees::LESS as i32
            + i32::from(value == threshold) * DecisionTrees::EQUAL as i32
            + i32::from(value > threshold) * DecisionTrees::GREATER as i32;
        // A threshold of NaN counts as less than any number.
        let outcome = match ordered {
            0 if value.partial_cmp(&value).is_none() => DecisionTrees::MISSING as i32,
            0 => DecisionTrees::GREATER as i32,
            _ => ordered,
        };
        link[2 + usize::from(outcome & link[1] == 0)]
    };
    for_each_part(results, roots.len(), roots.len() * depth.max(1), |first, results| {
        for (sample, results) in x[first * features..].chunks(features).zip(results.chunks_mut(roots.len())) {
            for (roots, results) in roots.chunks(ABREAST).zip(results.chunks_mut(ABREAST)) {
                let mut nodes: [i32; ABREAST] = std::array::from_fn(|at| roots[at.min(roots.len() - 1)]);
                for _ in 0..depth {
                    let before = nodes;
                    nodes.iter_mut().for_each(|at| *at = next(sample, *at));
                    if nodes == before {
                        break;
                    }
                }
                write(results, nodes.map(|at| at.clamp(0, links.len() as i32 - 1)));
            }
        }
    });
}

/// `[samples, trees]`: the leaf that each row of `x` reaches in each tree.
pub fn leaves(trees: &DecisionTrees, x: &Array) -> Option<Result<Array>> {
    let &DecisionTrees { links, thresholds, roots, depth } = trees;
    let dtype = x.dtype();
    let types = [thresholds, links, roots].map(Array::dtype);
    if !matches!(dtype, DType::F32 | DType::F64) || types != [dtype, DType::I32, DType::I32] || x.size() == 0
    {
        return None;
    }
    let dims = [x.dims::<2>().ok()?[0], roots.size() as i64];
    counters::performs(64 * depth * roots.size(), dims[0] as usize);
    let operands = [x, thresholds, links, roots];
    Some(Array::on_cpu_strided(
        &operands,
        &dims,
        DType::I32,
        Buffer::Fresh,
        move |inputs, output| match dtype {
            DType::F32 => write_leaves::<f32>(inputs, depth, output.elements()),
            _ => write_leaves::<f64>(inputs, depth, output.elements()),
        },
    ))
}
