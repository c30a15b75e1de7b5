//! Linear attention, a token at a time. A state's columns are independent, so a few stay in the cache.

use anyhow::Result;
use itertools::izip;
use rten_simd::SimdUnaryOp;
use rten_vecmath::Exp;

use super::folds::keep_lanes_together;
use super::threads::{Scattered, in_parallel, vectorized};
use super::view::View;
use super::{floats, write};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::Input;
use crate::mlx::runtime::counters;

const LANES: usize = 64;

/// One row of the columns that a task has.
type Row = [f32; LANES];

fn padded(values: &[f32]) -> Row {
    let mut row = [0.0; LANES];
    row[..values.len()].copy_from_slice(values);
    row
}

#[inline(always)]
fn product(vector: impl Iterator<Item = f32>, state: &[Row]) -> Row {
    let mut sums = [0.0; LANES];
    for (x, row) in vector.zip(state) {
        keep_lanes_together();
        sums.iter_mut().zip(row).for_each(|(sum, y)| *sum += x * y);
    }
    sums
}

fn run(inputs: &[Input], has_decays: bool, has_rates: bool, scale: f32, results: &Scattered) {
    let [batch, heads, group, length, size] = [0, 1, 2, 3, 4].map(|axis| inputs[0].dims[axis] as usize);
    let width = inputs[2].dims[4] as usize;
    let decay_size = inputs[4].dims[4] as usize;
    let first_state = batch * heads * group * length * width;
    let blocks = width.div_ceil(LANES);
    in_parallel(batch * heads * blocks, &|task| {
        let head = task / blocks;
        let first = task % blocks * LANES;
        let columns = LANES.min(width - first);
        let [queries, keys, values, past, decays, rates] =
            [0, 1, 2, 3, 4, 5].map(|at| View::<f32>::of(&inputs[at]).at(&[head / heads, head % heads]));
        let [mut scratch, mut key_scratch] = [Vec::new(), Vec::new()];
        let mut state: Vec<_> =
            (0..size).map(|row| padded(past.run(row * width + first, columns, &mut scratch))).collect();
        let mut kept = vec![1.0; size];
        let store = |start: usize, row: Row| {
            // SAFETY: one task has these columns of this head, and it writes each of their rows once.
            write(unsafe { results.run(start * width + first, columns) }, row);
        };
        vectorized!(for token in 0..length {
            if has_decays {
                match decays.run(token * decay_size, decay_size, &mut scratch) {
                    [decay] => kept.fill(decay.exp()),
                    decays => {
                        kept.copy_from_slice(decays);
                        Exp {}.map_mut(&mut kept);
                    }
                }
            }
            let key = keys.run(token * size, size, &mut key_scratch);
            let mut update = padded(values.run(token * width + first, columns, &mut scratch));
            if has_rates {
                let rate = rates.run(token, 1, &mut scratch)[0];
                let recalled = product(key.iter().zip(&kept).map(|(key, kept)| key * kept), &state);
                update = std::array::from_fn(|at| (update[at] - recalled[at]) * rate);
            }
            for (row, &key, &kept) in izip!(&mut state, key, &kept) {
                keep_lanes_together();
                *row = std::array::from_fn(|at| row[at] * kept + key * update[at]);
            }
            for query in (0..group).map(|member| member * length + token) {
                let output = product(queries.run(query * size, size, &mut scratch).iter().copied(), &state);
                store(head * group * length + query, output.map(|sum| sum * scale));
            }
        });
        (first_state / width + head * size..).zip(state).for_each(|(start, row)| store(start, row));
    });
}

/// The rows of all outputs and then those of the last states. See [`Array::attend_linearly`].
pub fn attend_linearly(
    operands: [&Array; 4],
    gates: [Option<&Array>; 2],
    scale: f32,
) -> Option<Result<Array>> {
    let [queries, keys, values, state] = operands;
    let [batch, heads, group, length, size] = queries.dims().ok()?;
    let width = values.dim(-1).ok()?;
    let has_rows_of = |x: &Array, size| x.shape() == [batch, heads, 1, length, size];
    let [decays, rates] = gates;
    let fits = has_rows_of(keys, size)
        && has_rows_of(values, width)
        && state.shape() == [batch, heads, size, width]
        && decays.is_none_or(|decays| has_rows_of(decays, 1) || has_rows_of(decays, size))
        && rates.is_none_or(|rates| has_rows_of(rates, 1));
    let operands = [queries, keys, values, state, decays.unwrap_or(keys), rates.unwrap_or(keys)];
    if !fits || operands.iter().any(|operand| operand.dtype() != DType::F32 || operand.size() == 0) {
        return None;
    }
    let [has_decays, has_rates] = gates.map(|gate| gate.is_some());
    counters::performs(7 * length as usize, state.size());
    Some(floats(&operands, &[batch * heads * (group * length + size), width], move |inputs, results| {
        run(inputs, has_decays, has_rates, scale, &Scattered::new(results));
    }))
}
