//! What recurrent layers share: their operands, directions and sequence lengths.
//!
//! Half-precision layers run in float32, because rounding would build up from step to step.

use crate::mlx::{Cell, CellExtras, Cost, Pieces, RecurrentLayer, Sequences};
use crate::ops::nn::named_activation::Activation::{self, Sigmoid, Tanh};
use crate::ops::prelude::*;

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
        self.clip.is_none() && self.activates_with(usual)
    }

    fn activates_with(&self, usual: &[Activation]) -> bool {
        self.activations.iter().all(|given| given == usual)
    }

    pub fn activate(&self, role: usize, x: &Array) -> Result<Array> {
        if let Ok(function) = self.activations.iter().map(|roles| roles[role]).all_equal_value() {
            return function.apply(x);
        }
        x.by_direction(|at, x| self.activations[at][role].apply(&x))
    }

    pub fn gate(&self, role: usize, x: &Array) -> Result<Array> {
        self.activate(role, &self.clip.map_or(Ok(x.clone()), |clip| Activation::Clip(-clip, clip).apply(x))?)
    }

    /// Checks the operands' shapes, and gathers them for a run.
    pub fn start<'a>(&'a self, frame: &Frame) -> Result<Operands<'a>> {
        let time_first = |x: &Array| if self.batch_first { x.widen()?.move_axis(0, 1) } else { x.widen() };
        let x = time_first(&frame[self.x])?;
        let [w, r] = self.weights.map(|weights| &frame[weights]);
        let [_, batch, inputs] = x.dims()?;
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
            given(self.bias, "the bias", &[directions, 2 * width], &Array::widen)?.unsqueeze(1)?.gates()?;
        let state = |&initial| given(initial, "an initial state", &[directions, batch, hidden], &time_first);
        let initial = self.initial.iter().map(state).try_collect()?;
        let lengths = frame.get(self.lengths).cloned();
        if let Some(lengths) = &lengths {
            ensure!(
                lengths.shape() == [batch],
                "sequence_lens {lengths} is not one length for each of {batch} rows"
            );
        }
        Ok(Operands { layer: self, x, biases, initial, lengths, backward: self.backward })
    }

    /// The operator's outputs, from those of [`Sequences::unroll`].
    pub fn outputs(&self, results: Vec<Array>) -> Result<Vec<Array>> {
        if !self.batch_first {
            return Ok(results);
        }
        results.iter().map(|result| result.move_axis(-2, 0)).collect()
    }

    /// The operator's outputs. `run` is given a long sequence in pieces, so that no more is projected at once.
    pub fn in_pieces(
        &self,
        frame: &Frame,
        run: impl Fn(&Operands) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        let operands = self.start(frame)?;
        let [steps, batch, inputs] = operands.x.dims()?;
        let [directions, hidden, width] = frame[self.weights[1]].dims()?;
        let gates = shape::element_count(&[directions, batch, width])? as u64;
        let cost = Cost {
            scratch_bytes: 8 * gates,
            operations: gates.saturating_mul(2 * (inputs + hidden) as u64),
            fewest: 1,
        };
        if cost.piece_len(steps) >= steps {
            return self.outputs(run(&operands)?);
        }
        let x = operands.x.broadcast_to(&[directions, steps, batch, inputs])?;
        let order =
            Sequences::new(x.clone(), operands.initial.clone(), operands.lengths.as_ref(), self.backward)?;
        let x = order.turned(&x)?;
        let mut piece = Operands { backward: &[false; 2][..directions as usize], ..operands.clone() };
        let mut pieces = Pieces::begin();
        let mut history = Vec::new();
        for span in Pieces::spans(steps, cost) {
            piece.x = x.slice_axis(1, span)?;
            let within_piece = |lengths: &Array| lengths.sub(span.start)?.clip(0, span.len);
            piece.lengths = operands.lengths.as_ref().map(within_piece).transpose()?;
            let mut results = run(&piece)?;
            let hidden_states = results.remove(0).move_axis(1, 0)?;
            for (state, new) in piece.initial.iter_mut().zip(results) {
                *state = match &piece.lengths {
                    // A row that has ended keeps its last state, which is zero if it had no steps at all.
                    Some(lengths) if span.start > 0 => {
                        new.keep_where(&lengths.greater(0)?.unsqueeze(1)?, &*state)?
                    }
                    _ => new,
                };
            }
            pieces.settle(&[&hidden_states], &piece.initial.iter().collect_vec())?;
            history.push(hidden_states);
        }
        let y = order.turned(&Array::concat(&history.iter().collect_vec(), 1)?)?.move_axis(0, 1)?;
        self.outputs([y].into_iter().chain(piece.initial).collect())
    }
}

#[derive(Clone)]
pub struct Operands<'a> {
    layer: &'a Layer,
    /// `[steps, batch, inputs]`, perhaps with an axis of directions in front.
    pub x: Array,
    /// For the inputs and for the hidden state, as `[directions, 1, gates * hidden]`.
    pub biases: [Array; 2],
    pub initial: Vec<Array>,
    /// `[batch]`.
    pub lengths: Option<Array>,
    backward: &'static [bool],
}

impl Operands<'_> {
    /// Every step's input as a row of one matrix.
    pub fn rows(&self) -> Result<Array> {
        let (directions, rest) = self.x.shape().split_at(self.x.rank() - 3);
        self.x.reshape(&[directions, &[rest[0] * rest[1], rest[2]]].concat())
    }

    /// What the inputs and both biases add to the gates.
    pub fn projected(&self, frame: &Frame) -> Result<Array> {
        self.rows()?.matmul(&frame[self.layer.weights[0]])?.add(self.biases[0].add(&self.biases[1])?)
    }

    /// What the layer steps through, from the projection of [`Self::rows`].
    fn sequences(&self, projected: &Array) -> Result<Sequences> {
        let steps = self.x.dim(-3)?;
        let batch = self.x.dim(-2)?;
        let backward = self.backward;
        let projected = projected.reshape(&[backward.len() as i64, steps, batch, projected.dim(-1)?])?;
        Sequences::new(projected, self.initial.clone(), self.lengths.as_ref(), backward)
    }

    /// The results of [`Sequences::unroll`] for a layer that [`Layer::has_only`] the default activations.
    pub fn with_plain_cell(&self, cell: Cell, projected: &Array, weights: &Array) -> Result<Vec<Array>> {
        let layer = RecurrentLayer { sequences: self.sequences(projected)?, cell, weights: weights.clone() };
        layer.run()
    }

    /// The same for a layer that clips, or has `weight_scales`, if the device has one kernel for it.
    pub fn in_one_kernel(
        &self,
        cell: Cell,
        projected: &Array,
        weights: &Array,
        weight_scales: Option<&Array>,
    ) -> Result<Option<Vec<Array>>> {
        let usual: &[_] = match cell {
            Cell::Rnn => &[Tanh],
            Cell::Gru | Cell::GruResetLast { .. } => &[Sigmoid, Tanh],
            Cell::Lstm => &[Sigmoid, Tanh, Tanh],
        };
        if !self.layer.activates_with(usual) {
            return Ok(None);
        }
        let layer = RecurrentLayer { sequences: self.sequences(projected)?, cell, weights: weights.clone() };
        layer.run_on_cpu(CellExtras { clip: self.layer.clip, weight_scales })
    }

    /// The same for any other layer.
    pub fn unroll(
        &self,
        projected: &Array,
        step: impl Fn(i64, &Array, &[Array]) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        self.sequences(projected)?.unroll(step)
    }
}
