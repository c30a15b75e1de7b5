//! What recurrent layers share: their operands, directions and sequence lengths.
//!
//! Half-precision layers run in float32, because rounding would build up from step to step.

use crate::mlx::{Cell, RecurrentLayer, Sequences};
use crate::ops::nn::named_activation::Activation;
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
        self.clip.is_none() && self.activations.iter().all(|given| given == usual)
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
        Ok(Operands { layer: self, x, biases, initial, lengths })
    }
}

pub struct Operands<'a> {
    layer: &'a Layer,
    /// `[steps, batch, inputs]`.
    pub x: Array,
    /// For the inputs and for the hidden state, as `[directions, 1, gates * hidden]`.
    pub biases: [Array; 2],
    pub initial: Vec<Array>,
    /// `[batch]`.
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

    /// What the layer steps through, from the projection of [`Self::rows`].
    fn sequences(&self, projected: &Array) -> Result<Sequences> {
        let [steps, batch, _] = self.x.dims()?;
        let backward = self.layer.backward;
        let projected = projected.reshape(&[backward.len() as i64, steps, batch, projected.dim(-1)?])?;
        Sequences::new(projected, self.initial.clone(), self.lengths.as_ref(), backward)
    }

    /// The operator's outputs, from those of [`Sequences::unroll`].
    fn outputs(&self, results: Vec<Array>) -> Result<Vec<Array>> {
        if !self.layer.batch_first {
            return Ok(results);
        }
        results.iter().map(|result| result.move_axis(-2, 0)).collect()
    }

    /// The operator's outputs for a layer that [`Layer::has_only`] the default activations.
    pub fn with_plain_cell(&self, cell: Cell, projected: &Array, weights: &Array) -> Result<Vec<Array>> {
        let layer = RecurrentLayer { sequences: self.sequences(projected)?, cell, weights: weights.clone() };
        self.outputs(layer.run()?)
    }

    /// The operator's outputs for any other layer. [`Sequences::unroll`] describes `step`.
    pub fn unroll(
        &self,
        projected: &Array,
        step: impl Fn(i64, &Array, &[Array]) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        self.outputs(self.sequences(projected)?.unroll(step)?)
    }
}
