//! Recurrent layers, each as its one step.

use super::layer::{Layer, Operands};
use crate::mlx::{Cell, formula, fused};
use crate::ops::nn::named_activation::Activation::{self, Sigmoid, Tanh};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("RNN", 7.., rnn),
    op("GRU", 7.., gru),
    op("LSTM", 7.., lstm),
    op("DynamicQuantizeLSTM", 1.., quantized_lstm)
        .domain("com.microsoft")
        .limits("A batch's hidden states share one scale; the CPU provider has one for each thread's rows"),
];

/// Weights as `[directions, inputs, gates * hidden]`.
fn matrices(node: &mut Binder, index: usize) -> Result<Operand<Array>> {
    let weights = node.tensor(index, FLOAT)?;
    Ok(node.prepared(weights, "recurrent", |weights| weights.widen()?.matrix_transpose()))
}

fn rnn(node: &mut Binder) -> Bound {
    let weights = [matrices(node, 1)?, matrices(node, 2)?];
    let layer = Layer::new(node, weights, 1, 1, &[Tanh])?;
    node.computes(move |frame| {
        layer.in_pieces(frame, |operands| {
            if layer.has_only(&[Tanh]) {
                return operands.with_plain_cell(Cell::Rnn, &operands.projected(frame)?, &frame[weights[1]]);
            }
            let projected = operands.projected(frame)?;
            if let Some(results) = operands.in_one_kernel(Cell::Rnn, &projected, &frame[weights[1]], None)? {
                return Ok(results);
            }
            operands.unroll(&projected, |_, x, state| {
                Ok(vec![layer.gate(0, &state[0].matmul(&frame[weights[1]])?.add(x)?)?])
            })
        })
    })
}

fn gru(node: &mut Binder) -> Bound {
    let weights = [matrices(node, 1)?, matrices(node, 2)?];
    let layer = Layer::new(node, weights, 3, 1, &[Sigmoid, Tanh])?;
    let resets_last = node.attr_or("linear_before_reset", false)?;
    let plain = layer.has_only(&[Sigmoid, Tanh]);
    node.computes(move |frame| {
        layer.in_pieces(frame, |operands| {
            let r = &frame[weights[1]];
            let blend = |update: &Array, new: &Array, old: &Array| {
                Ok(vec![formula!(|old, new, update| old.sub(new)?.mul(update)?.add(new))?])
            };
            if resets_last {
                let projected = operands.rows()?.matmul(&frame[weights[0]])?.add(&operands.biases[0])?;
                let cell = Cell::GruResetLast { bias: operands.biases[1].clone() };
                if plain {
                    return operands.with_plain_cell(cell, &projected, r);
                }
                if let Some(results) = operands.in_one_kernel(cell, &projected, r, None)? {
                    return Ok(results);
                }
                return operands.unroll(&projected, |_, x, state| {
                    let [xz, xr, xn] = x.gates()?;
                    let [hz, hr, hn] = state[0].matmul(r)?.add(&operands.biases[1])?.gates()?;
                    let new = layer.gate(1, &layer.gate(0, &xr.add(hr)?)?.mul(hn)?.add(xn)?)?;
                    blend(&layer.gate(0, &xz.add(hz)?)?, &new, &state[0])
                });
            }
            let projected = operands.projected(frame)?;
            if plain {
                return operands.with_plain_cell(Cell::Gru, &projected, r);
            }
            if let Some(results) = operands.in_one_kernel(Cell::Gru, &projected, r, None)? {
                return Ok(results);
            }
            let hidden = r.dim(1)?;
            let gates = Span::new(0, 2 * hidden);
            let rest = Span::new(2 * hidden, hidden);
            let r_gates = r.slice_axis(-1, gates)?;
            let r_new = r.slice_axis(-1, rest)?;
            operands.unroll(&projected, |_, x, state| {
                let [update, reset] =
                    layer.gate(0, &state[0].matmul(&r_gates)?.add(x.slice_axis(-1, gates)?)?)?.gates()?;
                let new =
                    layer.gate(1, &reset.mul(&state[0])?.matmul(&r_new)?.add(x.slice_axis(-1, rest)?)?)?;
                blend(&update, &new, &state[0])
            })
        })
    })
}

struct Lstm {
    layer: Layer,
    peepholes: Option<Operand<Array>>,
    /// Whether the forget gate is one less the input gate.
    coupled: bool,
}

impl Lstm {
    const USUAL: &[Activation] = &[Sigmoid, Tanh, Tanh];

    fn new(node: &mut Binder, weights: [Operand<Array>; 2]) -> Result<Self> {
        Ok(Self {
            layer: Layer::new(node, weights, 4, 2, Self::USUAL)?,
            peepholes: node.optional_tensor(7, FLOAT)?,
            coupled: node.attr_or("input_forget", false)?,
        })
    }

    fn is_plain(&self) -> bool {
        self.layer.has_only(Self::USUAL) && self.has_plain_gates()
    }

    fn has_plain_gates(&self) -> bool {
        self.peepholes.is_none() && !self.coupled
    }

    /// `recur` gives what the hidden state adds to the gates at a step.
    fn unroll(
        &self,
        frame: &Frame,
        operands: &Operands,
        projected: &Array,
        recur: impl Fn(i64, &Array) -> Result<Array>,
    ) -> Result<Vec<Array>> {
        let layer = &self.layer;
        let [directions, _, hidden] = operands.initial[0].dims()?;
        let peepholes = frame.get(self.peepholes).map(|given| {
            ensure!(
                given.shape() == [directions, 3 * hidden],
                "the peepholes {given} do not fit {hidden} hidden units"
            );
            given.widen()?.unsqueeze(1)?.gates::<3>()
        });
        let peepholes = peepholes.transpose()?;
        operands.unroll(projected, |at, x, state| {
            let sums = recur(at, &state[0])?.add(x)?;
            if self.is_plain() {
                return Cell::lstm_step(&sums, &state[1]);
            }
            let [input, output, forget, new] = sums.gates()?;
            let gate = |x: &Array, index: usize, cell: &Array| match &peepholes {
                Some(peepholes) => layer.gate(0, &peepholes[index].mul(cell)?.add(x)?),
                None => layer.gate(0, x),
            };
            let input = gate(&input, 0, &state[1])?;
            let forget = if self.coupled { input.neg()?.add(1)? } else { gate(&forget, 2, &state[1])? };
            let cell = forget.mul(&state[1])?.add(input.mul(layer.gate(1, &new)?)?)?;
            Ok(vec![gate(&output, 1, &cell)?.mul(layer.activate(2, &cell)?)?, cell])
        })
    }
}

fn lstm(node: &mut Binder) -> Bound {
    let weights = [matrices(node, 1)?, matrices(node, 2)?];
    let lstm = Lstm::new(node, weights)?;
    node.computes(move |frame| {
        lstm.layer.in_pieces(frame, |operands| {
            if lstm.is_plain() {
                return operands.with_plain_cell(Cell::Lstm, &operands.projected(frame)?, &frame[weights[1]]);
            }
            let projected = operands.projected(frame)?;
            if lstm.has_plain_gates()
                && let Some(results) =
                    operands.in_one_kernel(Cell::Lstm, &projected, &frame[weights[1]], None)?
            {
                return Ok(results);
            }
            lstm.unroll(frame, operands, &projected, |_, hidden| hidden.matmul(&frame[weights[1]]))
        })
    })
}

fn quantized_lstm(node: &mut Binder) -> Bound {
    let weights = [node.tensor(1, INTEGER)?, node.tensor(2, INTEGER)?];
    let scales = [node.tensor(8, FLOAT)?, node.tensor(10, FLOAT)?];
    let zeros = [node.tensor(9, INTEGER)?, node.tensor(11, INTEGER)?];
    let lstm = Lstm::new(node, weights)?;
    node.computes(move |frame| {
        let operands = lstm.layer.start(frame)?;
        // The weights become floats once for all steps. Their products with 8-bit values are exact.
        let [input, hidden] = [0, 1].map(|at| {
            let weights = &frame[weights[at]];
            let scale = &frame[scales[at]];
            let zero = &frame[zeros[at]];
            let [directions, _, width] = weights.dims()?;
            let fits = |x: &Array| x.shape() == [directions] || x.shape() == [directions, width];
            ensure!(
                fits(scale) && fits(zero),
                "the scale {scale} or the zero point {zero} does not fit {weights}"
            );
            let dims = [directions, 1, -1];
            Ok((weights.cast(DType::F32)?.sub(zero.reshape(&dims)?)?, scale.reshape(&dims)?))
        });
        let input = input?;
        let hidden = hidden?;
        let rounded = |x: &Array| {
            let [values, scale, zero] = x.quantize_dynamically()?;
            fused([&values, &zero], |x| x[0].cast(DType::F32)?.sub(&x[1])).map(|values| (values, scale))
        };
        // Steps that no row takes, and rows that have ended, stay out of the ranges.
        let mut x = operands.x.clone();
        if let Some(lengths) = &operands.lengths {
            x = x.keep_where(&Array::times(x.dim(0)?)?.less(lengths.reduce_all(Reduction::Max)?)?, 0)?;
        }
        let (values, scale) = rounded(&x.reshape(operands.rows()?.shape())?)?;
        let projected = values.matmul(&input.0)?.mul(input.1.mul(scale)?)?;
        let projected = projected.add(operands.biases[0].add(&operands.biases[1])?)?;
        if lstm.has_plain_gates()
            && let Some(results) =
                operands.in_one_kernel(Cell::Lstm, &projected, &hidden.0, Some(&hidden.1))?
        {
            return lstm.layer.outputs(results);
        }
        let results = lstm.unroll(frame, &operands, &projected, |step, state| {
            let state = match &operands.lengths {
                Some(lengths) if step > 0 => {
                    state.keep_where(&lengths.reshape(&[-1, 1])?.greater_equal(step)?, 0)?
                }
                _ => state.clone(),
            };
            let products = state.by_direction(|at, state| {
                let (values, scale) = rounded(&state)?;
                values.matmul(&hidden.0.slice_axis(0, Span::new(at as i64, 1))?)?.mul(scale)
            });
            products?.mul(&hidden.1)
        });
        lstm.layer.outputs(results?)
    })
}
