//! All the steps of a recurrent layer in one kernel.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use itertools::{Itertools, izip};
use rten_gemm::{GemmInputB, PackedBMatrix};
use rten_simd::SimdUnaryOp;
use rten_vecmath::{Sigmoid, Tanh};

use super::copy::dense_elements;
use super::folds::{Fold, Max, Min};
use super::matmul::{dense_matrix, multiply, pack};
use super::reduce::total;
use super::threads::{Scattered, in_parallel, vectorized};
use super::view::View;
use super::{floats, reserve, write};
use crate::ir::DType;
use crate::mlx::backend::cpu::primitive::Input;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Cell, CellExtras, RecurrentLayer};

/// Fewer rows than this do not repay packing the weights.
const LEAST_PACKED_ROWS: usize = 3;

/// Fewer steps than this do not repay aligning the weights.
const LEAST_ALIGNED_STEPS: usize = 16;

/// The most rows of a batch that go through their steps together.
const MOST_ROWS: usize = 48;

/// The multiplications that pay for waking another thread.
const LEAST_SHARED_WORK: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Rnn,
    Gru,
    GruResetLast,
    Lstm,
}

/// A copy that starts on a cache line. MLX's buffers do not, and so each of a vector's loads takes two.
fn aligned<'a>(values: &[f32], room: &'a mut Vec<f32>) -> &'a [f32] {
    const LINE: usize = 64;
    room.reserve(values.len() + LINE);
    let start = room.as_ptr().addr().wrapping_neg() % LINE / size_of::<f32>();
    room.resize(start, 0.0);
    room.extend_from_slice(values);
    &room[start..]
}

/// Adds `vector @ matrix` to `sums`, for a matrix whose rows are `stride` apart.
#[inline(always)]
fn add_product(sums: &mut [f32], vector: &[f32], matrix: &[f32], stride: usize) {
    let len = sums.len();
    let row = |index: usize| &matrix[index * stride..][..len];
    let (fours, rest) = vector.as_chunks::<4>();
    for (at, x) in (0..).step_by(4).zip(fours) {
        let [a, b, c, d] = [row(at), row(at + 1), row(at + 2), row(at + 3)];
        for column in 0..len {
            sums[column] += (x[0] * a[column] + x[1] * b[column]) + (x[2] * c[column] + x[3] * d[column]);
        }
    }
    for (at, x) in (4 * fours.len()..).zip(rest) {
        sums.iter_mut().zip(row(at)).for_each(|(sum, weight)| *sum += x * weight);
    }
}

/// Some columns of one direction's weights.
struct Weights<'a> {
    all: &'a [f32],
    width: usize,
    columns: Range<usize>,
    packed: Option<PackedBMatrix<f32>>,
}

impl<'a> Weights<'a> {
    fn new(all: &'a [f32], width: usize, columns: Range<usize>, rows: usize) -> Self {
        let is_packed = rows >= LEAST_PACKED_ROWS && !columns.is_empty();
        let packed = is_packed.then(|| pack(dense_matrix(all, width).slice((.., columns.clone()))));
        Self { all, width, columns, packed }
    }

    /// Adds the product of each row of `states` to our columns of that row of `sums`.
    fn add_products(&self, sums: &mut [f32], states: &[f32], scratch: &mut Vec<f32>) {
        let hidden = self.all.len() / self.width;
        let sums = sums.chunks_exact_mut(self.width).map(|row| &mut row[self.columns.clone()]);
        let Some(packed) = &self.packed else {
            return vectorized!(for (sums, state) in sums.zip(states.chunks_exact(hidden)) {
                add_product(sums, state, &self.all[self.columns.start..], self.width);
            });
        };
        let products = multiply(scratch, dense_matrix(states, hidden), GemmInputB::Packed(packed), 1.0);
        vectorized!(for (sums, products) in sums.zip(products.chunks_exact(self.columns.len())) {
            sums.iter_mut().zip(products).for_each(|(sum, product)| *sum += product);
        });
    }
}

#[inline(always)]
fn activate(function: impl SimdUnaryOp<f32>, sums: &mut [f32], clip: Option<f32>) {
    if let Some(clip) = clip {
        sums.iter_mut().for_each(|sum| *sum = Min.pair(Max.pair(*sum, -clip), clip));
    }
    function.map_mut(sums);
}

/// Replaces `values` with their 8-bit codes less the zero point, as `DynamicQuantizeLinear` makes those.
/// Returns the scale.
#[inline(always)]
fn quantize(values: &mut [f32]) -> f32 {
    let least = total(Min, values);
    let range = Max.pair(total(Max, values), 0.0) - Min.pair(least, 0.0);
    let scale = if range == 0.0 { 1.0 } else { range / 255.0 };
    let code = |x: f32| if x > 0.0 { x.min(255.0) } else { 0.0 };
    let zero = code(-least / scale).round_ties_even();
    values.iter_mut().for_each(|x| *x = code((*x / scale).round_ties_even() + zero) - zero);
    scale
}

/// Takes one row's sums to its next states. For a GRU that resets first, `sums` has been through [`reset`].
#[inline(always)]
fn advance(kind: Kind, clip: Option<f32>, sums: &mut [f32], x: &[f32], state: &mut [f32], cell: &mut [f32]) {
    let hidden = state.len();
    match kind {
        Kind::Rnn => {
            activate(Tanh {}, sums, clip);
            state.copy_from_slice(sums);
        }
        Kind::Lstm => {
            let (gates, new) = sums.split_at_mut(3 * hidden);
            activate(Sigmoid {}, gates, clip);
            activate(Tanh {}, new, clip);
            let [input, output, forget] = [0, 1, 2].map(|gate| &gates[gate * hidden..][..hidden]);
            for (cell, state, input, forget, new) in izip!(cell, &mut *state, input, forget, &*new) {
                *cell = forget * *cell + input * new;
                *state = *cell;
            }
            Tanh {}.map_mut(state);
            state.iter_mut().zip(output).for_each(|(state, output)| *state *= output);
        }
        Kind::Gru | Kind::GruResetLast => {
            let (gates, new) = sums.split_at_mut(2 * hidden);
            if kind == Kind::GruResetLast {
                gates.iter_mut().zip(x).for_each(|(gate, x)| *gate += x);
                activate(Sigmoid {}, gates, clip);
                for (new, reset, x) in izip!(&mut *new, &gates[hidden..], &x[2 * hidden..]) {
                    *new = reset * *new + x;
                }
            }
            activate(Tanh {}, new, clip);
            for (state, update, new) in izip!(state, &*gates, &*new) {
                *state = (*state - new) * update + new;
            }
        }
    }
}

/// Finishes a GRU's two gates, and gives the state that its third product reads.
fn reset(clip: Option<f32>, sums: &mut [f32], state: &[f32], kept: &mut [f32]) {
    let hidden = state.len();
    activate(Sigmoid {}, &mut sums[..2 * hidden], clip);
    izip!(kept, state, &sums[hidden..]).for_each(|(kept, state, reset)| *kept = state * reset);
}

/// The operands, all row-major.
struct Layer<'a> {
    kind: Kind,
    backward: &'static [bool],
    steps: usize,
    batch: usize,
    hidden: usize,
    width: usize,
    projected: Cow<'a, [f32]>,
    weights: Cow<'a, [f32]>,
    bias: Cow<'a, [f32]>,
    initial: [Cow<'a, [f32]>; 2],
    lengths: Vec<usize>,
    clip: Option<f32>,
    weight_scales: Option<Cow<'a, [f32]>>,
}

impl Layer<'_> {
    fn run_rows(&self, direction: usize, rows: Range<usize>, results: &Scattered) {
        let Self { kind, clip, steps, batch, hidden, width, .. } = *self;
        let store = |slot: usize, row: usize, values: &[f32]| {
            let start = ((slot * self.backward.len() + direction) * batch + rows.start + row) * hidden;
            // SAFETY: one task has each row of each direction, and it fills each slot once.
            write(unsafe { results.run(start, hidden) }, values.iter().copied());
        };
        let weights = &self.weights[direction * hidden * width..][..hidden * width];
        let mut room = Vec::new();
        let is_reread = steps >= LEAST_ALIGNED_STEPS && rows.len() < LEAST_PACKED_ROWS;
        let weights = if is_reread { aligned(weights, &mut room) } else { weights };
        let first_columns = if kind == Kind::Gru { 2 * hidden } else { width };
        let early = Weights::new(weights, width, 0..first_columns, rows.len());
        let late = Weights::new(weights, width, first_columns..width, rows.len());
        let ours = (direction * batch + rows.start) * hidden..(direction * batch + rows.end) * hidden;
        let [mut states, mut cells] = self.initial.each_ref().map(|all| all[ours.clone()].to_vec());
        let lengths = &self.lengths[rows.clone()];
        let mut sums = vec![0.0; rows.len() * width];
        let mut kept = states.clone();
        let mut scratch = Vec::new();
        for step in 0..lengths.iter().copied().max().unwrap_or(0) {
            let time = |row: usize| if self.backward[direction] { lengths[row] - 1 - step } else { step };
            let input = |row: usize| {
                &self.projected[((direction * steps + time(row)) * batch + rows.start + row) * width..]
                    [..width]
            };
            let active = || (0..rows.len()).filter(|&row| step < lengths[row]);
            let state_of = |row: usize| row * hidden..(row + 1) * hidden;
            if let Some(scales) = &self.weight_scales {
                kept.copy_from_slice(&states);
                // Rows that have ended stay out of the range.
                (0..rows.len())
                    .filter(|&row| lengths[row] < step)
                    .for_each(|row| kept[state_of(row)].fill(0.0));
                let mut scale = 0.0;
                vectorized!(scale = quantize(&mut kept));
                sums.fill(0.0);
                early.add_products(&mut sums, &kept, &mut scratch);
                vectorized!(for row in active() {
                    for (sum, by_column, x) in
                        izip!(&mut sums[row * width..], &scales[direction * width..], input(row))
                    {
                        *sum = *sum * scale * by_column + x;
                    }
                });
            } else {
                for row in active() {
                    let first = match kind {
                        Kind::GruResetLast => &self.bias[direction * width..][..width],
                        _ => input(row),
                    };
                    sums[row * width..][..width].copy_from_slice(first);
                }
                early.add_products(&mut sums, &states, &mut scratch);
            }
            if kind == Kind::Gru {
                for row in active() {
                    reset(clip, &mut sums[row * width..], &states[state_of(row)], &mut kept[state_of(row)]);
                }
                late.add_products(&mut sums, &kept, &mut scratch);
            }
            vectorized!(for row in active() {
                let state = &mut states[state_of(row)];
                advance(
                    kind,
                    clip,
                    &mut sums[row * width..][..width],
                    input(row),
                    state,
                    &mut cells[state_of(row)],
                );
                store(time(row), row, state);
            });
        }
        // A row without steps ends in zeros, not in its initial state.
        let zeros = vec![0.0; hidden];
        for (row, &length) in lengths.iter().enumerate() {
            (length..steps).for_each(|time| store(time, row, &zeros));
            let last =
                [&states, &cells].map(|all| if length > 0 { &all[row * hidden..][..hidden] } else { &zeros });
            store(steps, row, last[0]);
            if kind == Kind::Lstm {
                store(steps + 1, row, last[1]);
            }
        }
    }

    fn run(&self, results: &Scattered) {
        let directions = self.backward.len();
        let is_shared = self.steps * self.batch * self.hidden * self.width >= LEAST_SHARED_WORK;
        let shares = if is_shared { rayon::current_num_threads().div_ceil(directions) } else { 1 };
        // Quantized rows share a scale, and so a task.
        let size = if self.weight_scales.is_some() {
            self.batch
        } else {
            self.batch.div_ceil(shares).min(MOST_ROWS)
        };
        let tasks = (0..directions).cartesian_product((0..self.batch).step_by(size)).collect_vec();
        let run = |task: usize| {
            let (direction, first) = tasks[task];
            self.run_rows(direction, first..self.batch.min(first + size), results);
        };
        if is_shared { in_parallel(tasks.len(), &run) } else { (0..tasks.len()).for_each(run) }
    }
}

/// `[steps + states, directions, batch, hidden]`: the hidden state at each step, and then each last state.
pub fn recur(layer: &RecurrentLayer, extras: CellExtras) -> Option<Result<Array>> {
    let sequences = &layer.sequences;
    let [directions, steps, batch, width] = sequences.projected.dims().ok()?;
    let hidden = layer.weights.dim(1).ok()?;
    let initial = &sequences.initial;
    // An operand that this kind of cell does not read is another's double.
    let (kind, bias) = match &layer.cell {
        Cell::Rnn => (Kind::Rnn, &initial[0]),
        Cell::Gru => (Kind::Gru, &initial[0]),
        Cell::GruResetLast { bias } => (Kind::GruResetLast, bias),
        Cell::Lstm => (Kind::Lstm, &initial[0]),
    };
    let scales = extras.weight_scales.unwrap_or(bias);
    let is_quantized = extras.weight_scales.is_some();
    let clip = extras.clip;
    let operands = [&sequences.projected, &layer.weights, bias, &initial[0], initial.last()?, scales];
    if is_quantized && kind != Kind::Lstm {
        return None;
    }
    if operands.iter().any(|operand| operand.dtype() != DType::F32 || operand.size() == 0) {
        return None;
    }
    let backward = sequences.backward;
    let dims = [steps + initial.len() as i64, directions, batch, hidden];
    let [steps, batch, hidden, width] = [steps, batch, hidden, width].map(|dim| dim as usize);
    let kernel = move |inputs: &[Input], results: &mut _| {
        let [projected, weights, bias, states, cells] = [0, 1, 2, 3, 4].map(|at| dense_elements(&inputs[at]));
        let lengths = match inputs.get(6) {
            Some(lengths) => dense_elements::<i32>(lengths).iter().map(|&length| length as usize).collect(),
            None => vec![steps; batch],
        };
        let initial = [states, cells];
        let weight_scales =
            is_quantized.then(|| View::of(&inputs[5]).broadcast(&[directions, 1, width as i64]).into_dense());
        let layer = Layer {
            kind,
            backward,
            steps,
            batch,
            hidden,
            width,
            projected,
            weights,
            bias,
            initial,
            lengths,
            clip,
            weight_scales,
        };
        layer.run(&Scattered::new(results));
    };
    let launch = || {
        reserve(layer.weights.size())?;
        counters::performs(2 * hidden, sequences.projected.size());
        let lengths = sequences.lengths.as_ref().map(|lengths| lengths.cast(DType::I32)).transpose()?;
        floats(&operands.into_iter().chain(&lengths).collect_vec(), &dims, kernel)
    };
    Some(launch())
}
