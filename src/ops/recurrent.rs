//! Recurrent layers.
//!
//! Both directions advance together: a state is `[directions, batch, hidden]`. Every row takes every
//! step, and `sequence_lens` only picks among the results, so that it adds nothing to a step.
//! Half-precision layers run in float32, because rounding would build up from step to step.

use super::named_activation::Activation::{self, Sigmoid, Tanh};
use super::prelude::*;
use crate::mlx::fused;

pub const OPERATORS: &[Operator] = &[op("RNN", 7.., rnn), op("GRU", 7.., gru), op("LSTM", 7.., lstm)];

/// One of `N` equal parts of the last axis for each gate.
fn split<const N: usize>(x: &Array) -> Result<[Array; N]> {
    let size = x.dim(-1)? / N as i64;
    let parts: Vec<_> = (0..N as i64).map(|at| x.slice_axis(-1, Span::new(at * size, size))).try_collect()?;
    Ok(std::array::from_fn(|at| parts[at].clone()))
}

fn join(parts: &[Array], axis: i64) -> Result<Array> {
    Array::concat(&parts.iter().collect_vec(), axis)
}

/// Weights as `[directions, inputs, gates * hidden]`.
fn matrices(node: &mut Binder, index: usize) -> Result<Operand<Array>> {
    let weights = node.tensor(index, FLOAT)?;
    Ok(node.prepared(weights, "recurrent", |weights| weights.widen()?.matrix_transpose()))
}

struct Layer {
    x: Operand<Array>,
    /// For the inputs and for the hidden state.
    weights: [Operand<Array>; 2],
    bias: Option<Operand<Array>>,
    lengths: Option<Operand<Array>>,
    initial: Vec<Option<Operand<Array>>>,
    gates: i64,
    hidden: Option<i64>,
    /// For each direction, whether it runs backward.
    backward: &'static [bool],
    batch_first: bool,
    /// For each direction, one function for each role.
    activations: Vec<Vec<Activation>>,
    clip: Option<f32>,
}

impl Layer {
    fn new(
        node: &mut Binder,
        weights: [Operand<Array>; 2],
        gates: i64,
        states: usize,
        usual: &[Activation],
    ) -> Result<Self> {
        let backward: &[bool] = node.choice(
            "direction",
            &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])],
        )?;
        let names: Vec<String> = node.attr_or("activations", Vec::new())?;
        let mut parameters = [
            node.attr_or("activation_alpha", Vec::new())?.into_iter(),
            node.attr_or("activation_beta", Vec::<f32>::new())?.into_iter(),
        ];
        let named: Vec<_> =
            names.iter().map(|name| Activation::new(name, |at| parameters[at].next())).try_collect()?;
        let mut activations = named.chunks_exact(usual.len()).map(<[_]>::to_vec).collect_vec();
        // RNN's default names two, whatever its direction.
        ensure!(named.is_empty() || activations.len() >= backward.len(), "{names:?} are too few activations");
        activations.resize(backward.len(), usual.to_vec());
        node.wants_output(states);
        Ok(Self {
            x: node.tensor(0, FLOAT)?,
            weights,
            bias: node.optional_tensor(3, FLOAT)?,
            lengths: node.optional_tensor(4, INDEX)?,
            initial: (5..5 + states).map(|index| node.optional_tensor(index, FLOAT)).try_collect()?,
            gates,
            hidden: node.optional_attr("hidden_size")?,
            backward,
            batch_first: node.attr_or("layout", false)?,
            activations,
            clip: node.optional_attr("clip")?,
        })
    }

    fn has_only(&self, usual: &[Activation]) -> bool {
        self.clip.is_none() && self.activations.iter().all(|given| given == usual)
    }

    fn activate(&self, role: usize, x: &Array) -> Result<Array> {
        let functions = self.activations.iter().map(|roles| roles[role]);
        if let Ok(function) = functions.clone().all_equal_value() {
            return function.apply(x);
        }
        let one = |(at, function): (i64, Activation)| function.apply(&x.slice_axis(0, Span::new(at, 1))?);
        join(&(0..).zip(functions).map(one).collect::<Result<Vec<_>>>()?, 0)
    }

    fn gate(&self, role: usize, x: &Array) -> Result<Array> {
        self.activate(role, &self.clip.map_or(Ok(x.clone()), |clip| Activation::Clip(-clip, clip).apply(x))?)
    }

    /// Checks the operands' shapes, and gathers them for a run.
    fn start<'a>(&'a self, frame: &Frame) -> Result<Run<'a>> {
        let time_first = |x: &Array| if self.batch_first { x.widen()?.move_axis(0, 1) } else { x.widen() };
        let (x, [w, r]) = (time_first(&frame[self.x])?, self.weights.map(|weights| &frame[weights]));
        let ([steps, batch, inputs], directions) = (x.dims()?, self.backward.len() as i64);
        let hidden = self.hidden.map_or(r.dim(1), Ok)?;
        let width = hidden.saturating_mul(self.gates);
        ensure!(
            w.shape() == [directions, inputs, width] && r.shape() == [directions, hidden, width],
            "the weights do not fit {inputs} inputs, {hidden} hidden units and {directions} direction(s)"
        );
        let given = |operand, name, dims: &[i64], read: &dyn Fn(&Array) -> Result<Array>| {
            let value = frame.get(operand).map_or_else(|| Array::full(dims, x.dtype(), 0), read)?;
            ensure!(value.shape() == dims, "{name} {value} is not {dims:?}");
            Ok(value)
        };
        let biases =
            split(&given(self.bias, "the bias", &[directions, 2 * width], &Array::widen)?.unsqueeze(1)?)?;
        let state = |&initial| given(initial, "an initial state", &[directions, batch, hidden], &time_first);
        let initial = self.initial.iter().map(state).try_collect()?;
        let lengths = frame.get(self.lengths).map(|lengths| {
            ensure!(
                lengths.shape() == [batch],
                "sequence_lens {lengths} is not one length for each of {batch} rows"
            );
            lengths.within(0..=steps, "entry of sequence_lens")?.reshape(&[1, 1, batch, 1])
        });
        Ok(Run { layer: self, x, biases, initial, lengths: lengths.transpose()? })
    }
}

struct Run<'a> {
    layer: &'a Layer,
    /// `[steps, batch, inputs]`.
    x: Array,
    /// For the inputs and for the hidden state, as `[directions, 1, gates * hidden]`.
    biases: [Array; 2],
    initial: Vec<Array>,
    /// `[1, 1, batch, 1]`.
    lengths: Option<Array>,
}

impl Run<'_> {
    /// Every step's input as a row of one matrix.
    fn rows(&self) -> Result<Array> {
        let [steps, batch, inputs] = self.x.dims()?;
        self.x.reshape(&[steps * batch, inputs])
    }

    /// What the inputs and both biases add to the gates.
    fn projected(&self, frame: &Frame) -> Result<Array> {
        self.rows()?.matmul(&frame[self.layer.weights[0]])?.add(self.biases[0].add(&self.biases[1])?)
    }

    fn times(&self) -> Result<Array> {
        let steps = self.x.dim(0)?;
        Array::iota(steps, DType::I32)?.reshape(&[1, steps, 1, 1])
    }

    /// Turns `[directions, steps, batch, size]` between the order of time and that of the work.
    fn turned(&self, x: &Array) -> Result<Array> {
        let steps = x.dim(1)?;
        let one = |(at, &backward): (i64, &bool)| {
            let x = x.slice_axis(0, Span::new(at, 1))?;
            match &self.lengths {
                _ if !backward => Ok(x),
                None => x.slice_axis(1, Span { start: steps - 1, len: steps, step: -1 }),
                // Past a row's end these are negative, and wrap to its padding.
                Some(lengths) => x.take_along(&lengths.sub(1)?.sub(self.times()?)?, 1),
            }
        };
        join(&(0..).zip(self.layer.backward).map(one).collect::<Result<Vec<_>>>()?, 0)
    }

    /// Calls `step` with each step's index, its part of `projected` and the states, hidden one first.
    /// Gives the operator's outputs.
    fn unroll(
        &self,
        projected: &Array,
        step: impl Fn(i64, &Array, &[Array]) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        let ([directions, batch, hidden], steps) = (self.initial[0].dims()?, self.x.dim(0)?);
        let (width, dims) = (projected.dim(-1)?, [directions, steps, batch, hidden]);
        let inputs = self.turned(&projected.reshape(&[directions, steps, batch, width])?)?;
        let inputs = inputs.reshape(&[directions, steps * batch, width])?;
        let mut last = self.initial.clone();
        let mut history = vec![vec![Array::full(&[directions, 0, hidden], self.x.dtype(), 0)?]; last.len()];
        for at in (0..steps).take_while(|_| batch * hidden > 0) {
            last = step(at, &inputs.slice_axis(1, Span::new(at * batch, batch))?, &last)?;
            history.iter_mut().zip(&last).for_each(|(all, state)| all.push(state.clone()));
        }
        let all = |state: usize| join(&history[state], 1)?.reshape(&dims);
        let forward = all(0)?;
        let mut y = self.turned(&forward)?;
        if let Some(lengths) = self.lengths.as_ref().filter(|_| steps > 0) {
            y = y.keep_where(&self.times()?.less(lengths)?, 0)?;
            for (index, state) in last.iter_mut().enumerate() {
                let states = if index == 0 { forward.clone() } else { all(index)? };
                let ends = states.take_along(&lengths.sub(1)?, 1)?.keep_where(&lengths.greater(0)?, 0)?;
                *state = ends.reshape(&[directions, batch, hidden])?;
            }
        }
        let (y_order, state_order) =
            if self.layer.batch_first { ([2, 1, 0, 3], [1, 0, 2]) } else { ([1, 0, 2, 3], [0, 1, 2]) };
        [y.transpose(&y_order)]
            .into_iter()
            .chain(last.iter().map(|state| state.transpose(&state_order)))
            .collect()
    }
}

fn rnn(node: &mut Binder) -> Bound {
    let weights = [matrices(node, 1)?, matrices(node, 2)?];
    let layer = Layer::new(node, weights, 1, 1, &[Tanh])?;
    node.computes(move |frame| {
        let run = layer.start(frame)?;
        run.unroll(&run.projected(frame)?, |_, x, state| {
            Ok(vec![layer.gate(0, &state[0].matmul(&frame[weights[1]])?.add(x)?)?])
        })
    })
}

fn gru(node: &mut Binder) -> Bound {
    let weights = [matrices(node, 1)?, matrices(node, 2)?];
    let layer = Layer::new(node, weights, 3, 1, &[Sigmoid, Tanh])?;
    let (resets_last, plain) =
        (node.attr_or("linear_before_reset", false)?, layer.has_only(&[Sigmoid, Tanh]));
    node.computes(move |frame| {
        let (run, r) = (layer.start(frame)?, &frame[weights[1]]);
        let blend = |update: &Array, new: &Array, old: &Array| {
            Ok(vec![fused([update, new, old], |x| x[2].sub(&x[1])?.mul(&x[0])?.add(&x[1]))?])
        };
        if resets_last {
            let projected = run.rows()?.matmul(&frame[weights[0]])?.add(&run.biases[0])?;
            return run.unroll(&projected, |_, x, state| {
                let ([xz, xr, xn], [hz, hr, hn]) =
                    (split(x)?, split(&state[0].matmul(r)?.add(&run.biases[1])?)?);
                if plain {
                    return Ok(vec![fused([&xz, &hz, &xr, &hr, &xn, &hn, &state[0]], |x| {
                        let new = x[2].add(&x[3])?.sigmoid()?.mul(&x[5])?.add(&x[4])?.tanh()?;
                        x[6].sub(&new)?.mul(x[0].add(&x[1])?.sigmoid()?)?.add(&new)
                    })?]);
                }
                let new = layer.gate(1, &layer.gate(0, &xr.add(hr)?)?.mul(hn)?.add(xn)?)?;
                blend(&layer.gate(0, &xz.add(hz)?)?, &new, &state[0])
            });
        }
        let hidden = r.dim(1)?;
        let (gates, rest) = (Span::new(0, 2 * hidden), Span::new(2 * hidden, hidden));
        let (r_gates, r_new) = (r.slice_axis(-1, gates)?, r.slice_axis(-1, rest)?);
        run.unroll(&run.projected(frame)?, |_, x, state| {
            let [update, reset] =
                split(&layer.gate(0, &state[0].matmul(&r_gates)?.add(x.slice_axis(-1, gates)?)?)?)?;
            let new = layer.gate(1, &reset.mul(&state[0])?.matmul(&r_new)?.add(x.slice_axis(-1, rest)?)?)?;
            blend(&update, &new, &state[0])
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

    /// `recur` gives what the hidden state adds to the gates at a step.
    fn unroll(
        &self,
        frame: &Frame,
        run: &Run,
        projected: &Array,
        recur: impl Fn(i64, &Array) -> Result<Array>,
    ) -> Result<Vec<Array>> {
        let (layer, [directions, _, hidden]) = (&self.layer, run.initial[0].dims()?);
        let peepholes = frame.get(self.peepholes).map(|given| {
            ensure!(
                given.shape() == [directions, 3 * hidden],
                "the peepholes {given} do not fit {hidden} hidden units"
            );
            split::<3>(&given.widen()?.unsqueeze(1)?)
        });
        let peepholes = peepholes.transpose()?;
        let plain = layer.has_only(Self::USUAL) && peepholes.is_none() && !self.coupled;
        run.unroll(projected, |at, x, state| {
            let [input, output, forget, new] = split(&recur(at, &state[0])?.add(x)?)?;
            if plain {
                let cell = fused([&input, &new, &forget, &state[1]], |x| {
                    x[0].sigmoid()?.mul(x[1].tanh()?)?.add(x[2].sigmoid()?.mul(&x[3])?)
                })?;
                return Ok(vec![fused([&output, &cell], |x| x[0].sigmoid()?.mul(x[1].tanh()?))?, cell]);
            }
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
        let run = lstm.layer.start(frame)?;
        lstm.unroll(frame, &run, &run.projected(frame)?, |_, hidden| hidden.matmul(&frame[weights[1]]))
    })
}
