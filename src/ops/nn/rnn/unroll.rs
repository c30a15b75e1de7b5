//! What recurrent layers share: their operands, directions and sequence lengths.
//!
//! Both directions advance together: a state is `[directions, batch, hidden]`. Every row takes every
//! step, and `sequence_lens` only picks among the results, so that it adds nothing to a step.
//! Half-precision layers run in float32, because rounding would build up from step to step.

use crate::ops::nn::named_activation::Activation;
use crate::ops::prelude::*;

/// One of `N` equal parts of the last axis for each gate.
pub fn split<const N: usize>(x: &Array) -> Result<[Array; N]> {
    let size = x.dim(-1)? / N as i64;
    let parts: Vec<_> = (0..N as i64).map(|at| x.slice_axis(-1, Span::new(at * size, size))).try_collect()?;
    Ok(std::array::from_fn(|at| parts[at].clone()))
}

fn join(parts: &[Array], axis: i64) -> Result<Array> {
    Array::concat(&parts.iter().collect_vec(), axis)
}

/// Applies `f` to each direction's part of `x`, with its index.
pub fn by_direction(x: &Array, f: impl Fn(usize, Array) -> Result<Array>) -> Result<Array> {
    let part = |at| f(at as usize, x.slice_axis(0, Span::new(at, 1))?);
    join(&(0..x.dim(0)?).map(part).collect::<Result<Vec<_>>>()?, 0)
}

pub struct Layer {
    x: Operand<Array>,
    /// For the inputs and for the hidden state, as `[directions, inputs, gates * hidden]`.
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
    pub fn new(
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

    pub fn has_only(&self, usual: &[Activation]) -> bool {
        self.clip.is_none() && self.activations.iter().all(|given| given == usual)
    }

    pub fn activate(&self, role: usize, x: &Array) -> Result<Array> {
        if let Ok(function) = self.activations.iter().map(|roles| roles[role]).all_equal_value() {
            return function.apply(x);
        }
        by_direction(x, |at, x| self.activations[at][role].apply(&x))
    }

    pub fn gate(&self, role: usize, x: &Array) -> Result<Array> {
        self.activate(role, &self.clip.map_or(Ok(x.clone()), |clip| Activation::Clip(-clip, clip).apply(x))?)
    }

    /// Checks the operands' shapes, and gathers them for a run.
    pub fn start<'a>(&'a self, frame: &Frame) -> Result<Operands<'a>> {
        let time_first = |x: &Array| if self.batch_first { x.widen()?.move_axis(0, 1) } else { x.widen() };
        let x = time_first(&frame[self.x])?;
        let [w, r] = self.weights.map(|weights| &frame[weights]);
        let [steps, batch, inputs] = x.dims()?;
        let directions = self.backward.len() as i64;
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
        Ok(Operands { layer: self, x, biases, initial, lengths: lengths.transpose()? })
    }
}

pub struct Operands<'a> {
    layer: &'a Layer,
    /// `[steps, batch, inputs]`.
    pub x: Array,
    /// For the inputs and for the hidden state, as `[directions, 1, gates * hidden]`.
    pub biases: [Array; 2],
    pub initial: Vec<Array>,
    /// `[1, 1, batch, 1]`.
    pub lengths: Option<Array>,
}

impl Operands<'_> {
    /// Every step's input as a row of one matrix.
    pub fn rows(&self) -> Result<Array> {
        let [steps, batch, inputs] = self.x.dims()?;
        self.x.reshape(&[steps * batch, inputs])
    }

    /// What the inputs and both biases add to the gates.
    pub fn projected(&self, frame: &Frame) -> Result<Array> {
        self.rows()?.matmul(&frame[self.layer.weights[0]])?.add(self.biases[0].add(&self.biases[1])?)
    }

    /// The steps' indices, as `[1, steps, 1, 1]`.
    pub fn times(&self) -> Result<Array> {
        let steps = self.x.dim(0)?;
        Array::iota(steps, DType::I32)?.reshape(&[1, steps, 1, 1])
    }

    /// Turns `[directions, steps, batch, size]` between the order of time and that of the work.
    fn turned(&self, x: &Array) -> Result<Array> {
        let steps = x.dim(1)?;
        by_direction(x, |at, x| match &self.lengths {
            _ if !self.layer.backward[at] => Ok(x),
            None => x.slice_axis(1, Span { start: steps - 1, len: steps, step: -1 }),
            // Past a row's end these are negative, and wrap to its padding.
            Some(lengths) => x.take_along(&lengths.sub(1)?.sub(self.times()?)?, 1),
        })
    }

    /// Calls `step` with each step's index, its part of `projected` and the states, hidden one first.
    /// Gives the operator's outputs.
    pub fn unroll(
        &self,
        projected: &Array,
        step: impl Fn(i64, &Array, &[Array]) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        let [directions, batch, hidden] = self.initial[0].dims()?;
        let steps = self.x.dim(0)?;
        let width = projected.dim(-1)?;
        let dims = [directions, steps, batch, hidden];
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
        // A row without steps ends in zeros, not in its initial state.
        if steps == 0 {
            last.fill(Array::full(&[directions, batch, hidden], self.x.dtype(), 0)?);
        } else if let Some(lengths) = &self.lengths {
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
