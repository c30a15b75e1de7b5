//! Recurrent layers, once their inputs have been projected.
//!
//! Both directions advance together: a state is `[directions, batch, hidden]`. Every row takes every
//! step, and the lengths only pick among the results, so that they add nothing to a step.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::parameters::{Cell, CellExtras, RecurrentLayer, Sequences};
use crate::ir::DType;
use crate::ir::shape::Span;
use crate::mlx::backend::cpu;
use crate::mlx::backend::metal::recurrent as metal;
use crate::mlx::backend::metal::trial::{Trial, sample_array};
use crate::mlx::{Array, Pieces, formula};

fn join(parts: &[Array], axis: i64) -> Result<Array> {
    Array::concat(&parts.iter().collect_vec(), axis)
}

impl Array {
    /// One of `N` equal parts of the last axis for each gate.
    pub fn gates<const N: usize>(&self) -> Result<[Self; N]> {
        let size = self.dim(-1)? / N as i64;
        let parts: Vec<_> =
            (0..N as i64).map(|at| self.slice_axis(-1, Span::new(at * size, size))).try_collect()?;
        Ok(std::array::from_fn(|at| parts[at].clone()))
    }

    /// Applies `f` to each direction's part, with its index.
    pub fn by_direction(&self, f: impl Fn(usize, Self) -> Result<Self>) -> Result<Self> {
        let part = |at| f(at as usize, self.slice_axis(0, Span::new(at, 1))?);
        join(&(0..self.dim(0)?).map(part).collect::<Result<Vec<_>>>()?, 0)
    }

    /// The indices of `steps` steps, as `[1, steps, 1, 1]`.
    pub fn times(steps: i64) -> Result<Self> {
        Self::iota(steps, DType::I32)?.reshape(&[1, steps, 1, 1])
    }
}

impl Sequences {
    /// Turns `[directions, steps, batch, size]` between the order of time and that of the work.
    pub fn turned(&self, x: &Array) -> Result<Array> {
        let steps = x.dim(1)?;
        x.by_direction(|at, x| match &self.lengths {
            _ if !self.backward[at] => Ok(x),
            None => x.slice_axis(1, Span { start: steps - 1, len: steps, step: -1 }),
            // Past a row's end these are negative, and wrap to its padding.
            Some(lengths) => x.take_along(&lengths.sub(1)?.sub(Array::times(steps)?)?, 1),
        })
    }

    /// Calls `step` with each step's index, its projected input and the states. Returns the hidden states
    /// as `[steps, directions, batch, hidden]`, and then each last state.
    pub fn unroll(&self, step: impl Fn(i64, &Array, &[Array]) -> Result<Vec<Array>>) -> Result<Vec<Array>> {
        let [directions, steps, batch, width] = self.projected.dims()?;
        let hidden = self.initial[0].dim(-1)?;
        let dtype = self.projected.dtype();
        let inputs = self.turned(&self.projected)?.reshape(&[directions, steps * batch, width])?;
        let mut last = self.initial.clone();
        let mut history = vec![vec![Array::full(&[directions, 0, hidden], dtype, 0)?]; last.len()];
        let steps_with_work = if batch * hidden > 0 { steps } else { 0 };
        let kept_states = if self.lengths.is_some() { last.len() } else { 1 };
        let mut pieces = Pieces::begin();
        // The history's entries before this one are whole pieces, and the others single steps.
        let mut settled = 1;
        for at in 0..steps_with_work {
            last = step(at, &inputs.slice_axis(1, Span::new(at * batch, batch))?, &last)?;
            history.iter_mut().zip(&last).take(kept_states).for_each(|(all, state)| all.push(state.clone()));
            if pieces.is_due() {
                for all in &mut history[..kept_states] {
                    let piece = join(&all.split_off(settled), 1)?;
                    all.push(piece);
                }
                let results = history[..kept_states].iter().map(|all| &all[settled]).collect_vec();
                pieces.settle(&results, &last.iter().collect_vec())?;
                settled += 1;
            }
        }
        let all = |state: usize| join(&history[state], 1)?.reshape(&[directions, steps, batch, hidden]);
        let forward = all(0)?;
        let mut y = self.turned(&forward)?;
        // A row without steps ends in zeros, not in its initial state.
        if steps == 0 {
            last.fill(Array::full(&[directions, batch, hidden], dtype, 0)?);
        } else if let Some(lengths) = &self.lengths {
            y = y.keep_where(&Array::times(steps)?.less(lengths)?, 0)?;
            for (index, state) in last.iter_mut().enumerate() {
                let states = if index == 0 { forward.clone() } else { all(index)? };
                let ends = states.take_along(&lengths.sub(1)?, 1)?.keep_where(&lengths.greater(0)?, 0)?;
                *state = ends.reshape(&[directions, batch, hidden])?;
            }
        }
        last.insert(0, y.move_axis(0, 1)?);
        Ok(last)
    }
}

impl Cell {
    /// An LSTM's next hidden and cell states, from what its gates are given.
    pub fn lstm_step(sums: &Array, old: &Array) -> Result<Vec<Array>> {
        let [input, output, forget, new] = sums.gates()?;
        let cell = &formula!(|old, forget, input, new| {
            forget.sigmoid()?.mul(old)?.add(input.sigmoid()?.mul(new.tanh()?)?)
        })?;
        Ok(vec![formula!(|cell, output| output.sigmoid()?.mul(cell.tanh()?))?, cell.clone()])
    }
}

impl RecurrentLayer {
    /// Like [`Sequences::unroll`]. On Metal and on Linux's CPU it is one kernel, however many steps there are.
    pub fn run(&self) -> Result<Vec<Array>> {
        static TRIALS: [Trial; 4] = [
            Trial::new("RNN", 1),
            Trial::new("GRU", 1),
            Trial::new("GRU with linear_before_reset", 1),
            Trial::new("LSTM", 1),
        ];
        if let Some(results) = self.run_on_cpu(CellExtras::default())? {
            return Ok(results);
        }
        if !metal::takes(self)? {
            return self.unrolled();
        }
        let trial = match self.cell {
            Cell::Rnn => &TRIALS[0],
            Cell::Gru => &TRIALS[1],
            Cell::GruResetLast { .. } => &TRIALS[2],
            Cell::Lstm => &TRIALS[3],
        };
        trial.choose(self, || self.sample(), metal::run, Self::unrolled)
    }

    /// Like [`Self::run`], if the device is a CPU that has one kernel for it.
    pub fn run_on_cpu(&self, extras: CellExtras) -> Result<Option<Vec<Array>>> {
        self.check_shapes()?;
        let Some(states) = cpu::recur(self, extras)? else { return Ok(None) };
        let steps = self.sequences.projected.dim(1)?;
        let mut results = vec![states.slice_axis(0, Span::new(0, steps))?];
        for at in steps..states.dim(0)? {
            results.push(states.slice_axis(0, Span::new(at, 1))?.reshape(&states.shape()[1..])?);
        }
        Ok(Some(results))
    }

    /// The kernels check nothing themselves.
    fn check_shapes(&self) -> Result<()> {
        let projected = &self.sequences.projected;
        let [directions, _, _, width] = projected.dims()?;
        let hidden = self.weights.dim(1)?;
        let (gates, states) = match &self.cell {
            Cell::Rnn => (1, 1),
            Cell::Gru => (3, 1),
            Cell::GruResetLast { bias } => {
                ensure!(bias.shape() == [directions, 1, width], "the bias {bias} does not fit {projected}");
                (3, 1)
            }
            Cell::Lstm => (4, 2),
        };
        let initial = &self.sequences.initial;
        let fits = self.weights.shape() == [directions, hidden, width]
            && width == gates * hidden
            && initial.len() == states
            && initial.iter().all(|state| state.shape()[2] == hidden);
        ensure!(fits, "the weights {} and the states do not fit {projected}", self.weights);
        Ok(())
    }

    fn unrolled(&self) -> Result<Vec<Array>> {
        let weights = &self.weights;
        self.sequences.unroll(|_, x, states| {
            let old = &states[0];
            match &self.cell {
                Cell::Rnn => Ok(vec![old.matmul(weights)?.add(x)?.tanh()?]),
                Cell::Lstm => Cell::lstm_step(&old.matmul(weights)?.add(x)?, &states[1]),
                Cell::GruResetLast { bias } => {
                    let [xz, xr, xn] = x.gates()?;
                    let [hz, hr, hn] = old.matmul(weights)?.add(bias)?.gates()?;
                    Ok(vec![formula!(|old, xz, hz, xr, hr, xn, hn| {
                        let new = xr.add(hr)?.sigmoid()?.mul(hn)?.add(xn)?.tanh()?;
                        old.sub(&new)?.mul(xz.add(hz)?.sigmoid()?)?.add(&new)
                    })?])
                }
                Cell::Gru => {
                    let hidden = weights.dim(1)?;
                    let first_two = Span::new(0, 2 * hidden);
                    let third = Span::new(2 * hidden, hidden);
                    let sums =
                        old.matmul(&weights.slice_axis(-1, first_two)?)?.add(x.slice_axis(-1, first_two)?)?;
                    let [update, reset] = sums.sigmoid()?.gates()?;
                    let hn = reset.mul(old)?.matmul(&weights.slice_axis(-1, third)?)?;
                    let xn = x.slice_axis(-1, third)?;
                    Ok(vec![formula!(|old, update, xn, hn| {
                        let new = hn.add(xn)?.tanh()?;
                        old.sub(&new)?.mul(update)?.add(&new)
                    })?])
                }
            }
        })
    }

    /// A small layer with our kind of cell, with more hidden units than a threadgroup has threads.
    fn sample(&self) -> Result<Self> {
        let hidden = 260;
        let width = hidden * self.weights.dim(2)? / self.weights.dim(1)?;
        let state = |seed| sample_array(&[2, 3, hidden], 1.0, seed as i64);
        let sequences = Sequences {
            projected: sample_array(&[2, 3, 3, width], 1.0, 2)?,
            initial: (0..self.sequences.initial.len()).map(state).try_collect()?,
            lengths: Some(Array::table(3, |row| [3, 0, 2][row as usize])?.reshape(&[1, 1, 3, 1])?),
            backward: &[false, true],
        };
        let cell = match self.cell {
            Cell::GruResetLast { .. } => Cell::GruResetLast { bias: sample_array(&[2, 1, width], 1.0, 3)? },
            _ => self.cell.clone(),
        };
        Ok(Self { sequences, cell, weights: sample_array(&[2, hidden, width], 0.1, 4)? })
    }
}
