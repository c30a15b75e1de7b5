//! The layers of a hybrid decoder for sequences without padding: `GatedDeltaNet`, and its convolution.

use super::recurrence::Tokens;
use crate::mlx::{Window, formula};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, optional_pair, runs};
use crate::ops::nn::activation::{softplus, swish};
use crate::ops::nn::conv::weights_last;
use crate::ops::prelude::*;
use crate::ops::transformer::attention::core::scale_attribute;
use crate::ops::transformer::attention::packed::sequence_lengths;

pub const OPERATORS: &[Operator] = &[
    op("GatedDeltaNet", 1.., gated_delta_net).domain(MICROSOFT).limits("No `state_update_capacity`"),
    op("VarlenCausalConvWithState", 1.., packed_causal_conv)
        .domain(MICROSOFT)
        .limits("No `state_update_capacity`, and no `kernel_delta`"),
];

/// What is added to a head's sum of squares before it is normalized.
const LENGTH_EPSILON: f32 = 1e-12;

/// Neighbouring sequences of one length, which go together as a batch.
struct Batch {
    entries: Span,
    length: i64,
    first_token: i64,
}

impl Batch {
    /// Our rows of `[tokens, ..]`, as `[entries, length, ..]`.
    fn of(&self, x: &Array) -> Result<Array> {
        let rows = x.slice_axis(0, Span::new(self.first_token, self.entries.len * self.length))?;
        rows.reshape(&[&[self.entries.len, self.length], &x.shape()[1..]].concat())
    }

    /// Joins what `layer` gives for each batch: outputs of `[entries, length, ..]` by token, and states.
    fn for_each(lengths: &[i64], layer: impl Fn(&Self) -> Result<[Array; 2]>) -> Result<Vec<Array>> {
        ensure!(!lengths.is_empty(), "there are no sequences");
        let mut outputs = Vec::new();
        let mut states = Vec::new();
        let mut first_token = 0;
        for (&length, entry, entries) in runs(lengths) {
            let [y, state] = layer(&Self { entries: Span::new(entry, entries), length, first_token })?;
            outputs.push(y.reshape(&[&[entries * length], &y.shape()[2..]].concat())?);
            states.push(state);
            first_token += entries * length;
        }
        [outputs, states].iter().map(|parts| Array::concat(&parts.iter().collect_vec(), 0)).collect()
    }
}

fn refuse_state_updates(node: &mut Binder) -> Result<()> {
    ensure!(node.attr_or("state_update_capacity", 0i64)? == 0, "state_update_capacity is not supported");
    Ok(())
}

fn packed_causal_conv(node: &mut Binder) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let weights = weights_last(node)?;
    let bounds = node.ints(2)?;
    let bias = node.optional_tensor(3, UP_TO_FLOAT32)?;
    let past = node.tensor(4, UP_TO_FLOAT32)?;
    let gated = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let dilation: i64 = node.attr_or("dilation", 1)?;
    ensure!((1..=i32::MAX.into()).contains(&dilation), "dilation = {dilation} is out of range");
    refuse_state_updates(node)?;
    // These belong to `kernel_delta`.
    node.ignore_attr("delta_offset");
    node.ignore_attr("group_size");
    node.wants_output(1);

    node.computes(move |frame| {
        let past = &frame[past];
        let bias = frame.get(bias);
        let [tokens, channels] = frame[x].dims()?;
        let lengths = sequence_lengths(&frame[bounds], tokens)?;
        let [outputs, size, inputs] = frame[weights].dims()?;
        ensure!(outputs == channels && inputs == 1 && size > 0, "the weights are not one kernel per channel");
        ensure!(bias.is_none_or(|bias| bias.shape() == [channels]), "the bias is not one value per channel");
        let reach = (size - 1) * dilation;
        let dims = [lengths.len() as i64, channels, reach];
        ensure!(past.shape() == dims, "the past state {past} is not {dims:?}");
        Batch::for_each(&lengths, |batch| {
            let new = batch.of(&frame[x])?;
            let all = Array::concat(&[&past.slice_axis(0, batch.entries)?.matrix_transpose()?, &new], 1)?;
            let window =
                Window { size, stride: 1, dilation: dilation.min(reach.max(1)), before: 0, after: 0 };
            let y = if new.size() == 0 { new } else { all.conv(&frame[weights], &[window], channels)? };
            let y = y.affine(None, bias)?;
            let state = all.slice_axis(1, Span::new(batch.length, reach))?.matrix_transpose()?;
            Ok([if gated { swish(&y, 1.0)? } else { y }, state])
        })
    })
}

/// How raw projections become the logarithms of decays.
#[derive(Clone, Copy)]
struct DecayGate {
    log_factor: Operand<Array>,
    bias: Operand<Array>,
    /// With this the gate is a sigmoid, and otherwise a softplus.
    lower_bound: Option<f32>,
}

impl DecayGate {
    fn bind(node: &mut Binder) -> Result<Option<Self>> {
        let names = [
            ("none", None),
            ("softplus", Some(false)),
            ("qwen", Some(false)),
            ("sigmoid", Some(true)),
            ("kda", Some(true)),
        ];
        let lower_bound = node.attr_or("gate_lower_bound", -5.0)?;
        let Some(is_bounded) = node.choice("gate_activation", &names)? else { return Ok(None) };
        Ok(Some(Self {
            log_factor: node.tensor(7, UP_TO_FLOAT32)?,
            bias: node.tensor(8, UP_TO_FLOAT32)?,
            lower_bound: is_bounded.then_some(lower_bound),
        }))
    }

    /// `x` is `[tokens, heads, size]`.
    fn apply(&self, frame: &Frame, x: &Array) -> Result<Array> {
        let [_, heads, size] = x.dims()?;
        let log_factor = frame[self.log_factor].reshape(&[heads, 1])?;
        let bias = frame[self.bias].reshape(&[heads, -1])?;
        ensure!([1, size].contains(&bias.dim(1)?), "dt_bias does not fit decays of {x}");
        match self.lower_bound {
            Some(bound) => formula!(|x, bias, log_factor, bound| x
                .add(bias)?
                .mul(log_factor.exp()?)?
                .sigmoid()?
                .mul(bound)),
            None => formula!(|x, bias, log_factor| softplus(&x.add(bias)?)?.mul(log_factor.exp()?)?.neg()),
        }
    }
}

/// Queries, keys and values of `[.., heads, size]`, from one array and the shape of the state.
fn unpacked(all: &Array, state: Option<&Array>) -> Result<[Array; 3]> {
    let [_, heads, value_size, key_size] = state.context("packed queries need an initial state")?.dims()?;
    let key_width = (all.dim(-1)? - heads * value_size) / 2;
    let fits = key_width > 0 && key_size > 0 && key_width % key_size == 0;
    ensure!(
        fits && 2 * key_width + heads * value_size == all.dim(-1)?,
        "{all} does not fit the initial state"
    );
    let part = |start, count, size| {
        let dims = [&all.shape()[..all.rank() - 1], &[count, size]].concat();
        all.slice_axis(-1, Span::new(start, count * size))?.reshape(&dims)
    };
    let key_heads = key_width / key_size;
    Ok([
        part(0, key_heads, key_size)?,
        part(key_width, key_heads, key_size)?,
        part(2 * key_width, heads, value_size)?,
    ])
}

fn gated_delta_net(node: &mut Binder) -> Bound {
    let query = node.tensor(0, UP_TO_FLOAT32)?;
    let key_and_value = optional_pair(node, 1)?;
    let bounds = node.optional_ints(3)?;
    let (is_gated, is_delta) = Tokens::update_rule(node)?;
    let decays = is_gated.then(|| node.tensor(4, UP_TO_FLOAT32)).transpose()?;
    let rates = is_delta.then(|| node.tensor(5, UP_TO_FLOAT32)).transpose()?;
    let past = node.optional_tensor(6, UP_TO_FLOAT32)?;
    let gate = DecayGate::bind(node)?;
    let squashes_rates = node.choice("beta_activation", &[("none", false), ("sigmoid", true)])?;
    let normalizes = node.attr_or("qk_l2_norm", false)?;
    let scale = scale_attribute(node)?;
    refuse_state_updates(node)?;
    node.ignore_input(10);
    node.ignore_attr("chunk_size");
    node.wants_output(1);

    node.computes(move |frame| {
        let past = frame.get(past);
        let [q, k, v] = match key_and_value {
            Some([k, v]) => [frame[query].clone(), frame[k].clone(), frame[v].clone()],
            None => unpacked(&frame[query], past)?,
        };
        ensure!(matches!(q.rank(), 3 | 4), "the queries {q} are not by token and head");
        let token_dims = &q.shape()[..q.rank() - 2];
        let count = shape::element_count(token_dims)? as i64;
        let key_heads = q.dim(-2)?;
        let key_size = q.dim(-1)?;
        let heads = v.dim(-2)?;
        let fits = k.shape() == q.shape() && v.shape()[..v.rank() - 2] == *token_dims;
        let has_heads = key_size > 0 && (1..=heads).contains(&key_heads) && heads % key_heads == 0;
        ensure!(fits && has_heads, "the queries {q}, keys {k} and values {v} do not fit together");
        let lengths = match (frame.get(bounds), token_dims) {
            (Some(bounds), _) => sequence_lengths(bounds, count)?,
            (None, &[batch, length]) => vec![length; batch as usize],
            (None, _) => {
                let batch = past.context("there are neither lengths nor an initial state")?.dim(0)?;
                ensure!(
                    batch > 0 && count % batch == 0,
                    "{count} tokens do not split into {batch} sequences"
                );
                vec![count / batch; batch as usize]
            }
        };
        let state_dims = [lengths.len() as i64, heads, v.dim(-1)?, key_size];
        let past = past.cloned().map_or_else(|| Array::full(&state_dims, DType::F32, 0), Ok)?;
        ensure!(past.shape() == state_dims, "the initial state {past} is not {state_dims:?}");

        let by_head = |x: &Array, sizes: &[i64]| {
            let size = if x.rank() == q.rank() { x.dim(-1)? } else { 1 };
            let fits = x.rank() <= q.rank() && x.shape().starts_with(&[token_dims, &[heads]].concat());
            ensure!(fits && sizes.contains(&size), "{x} does not fit the tokens and heads of {v}");
            x.widen()?.reshape(&[count, heads, size])
        };
        // A head's length is its root mean square times the root of its size.
        let root = (key_size as f32).sqrt();
        let shared = |x: &Array| {
            let x = x.widen()?.reshape(&[count, key_heads, key_size])?;
            let x =
                if normalizes { x.rms_norm(None, LENGTH_EPSILON / key_size as f32)?.div(root)? } else { x };
            x.repeat_axis(1, 1, heads / key_heads)
        };
        let mut decays = frame.get(decays).map(|x| by_head(x, &[1, key_size])).transpose()?;
        if let Some(gate) = gate {
            decays = decays.map(|x| gate.apply(frame, &x)).transpose()?;
        }
        let mut rates = frame.get(rates).map(|x| by_head(x, &[1])).transpose()?;
        if squashes_rates {
            rates = rates.map(|x| x.sigmoid()).transpose()?;
        }
        let values = by_head(&v, &[state_dims[2]])?;
        let all = Tokens {
            queries: shared(&q)?,
            keys: shared(&k)?,
            values,
            decays,
            rates,
            scale: scale.unwrap_or(1.0 / root),
        };

        let mut results = Batch::for_each(&lengths, |batch| {
            let tokens = all.map(|x| batch.of(x)?.transpose(&[0, 2, 1, 3])?.unsqueeze(2))?;
            // This operator's state has the values' axis first.
            let (y, state) = tokens.run(&past.slice_axis(0, batch.entries)?.matrix_transpose()?)?;
            let y = y.reshape(&[batch.entries.len, heads, batch.length, state_dims[2]])?;
            Ok([y.transpose(&[0, 2, 1, 3])?, state.matrix_transpose()?])
        })?;
        results[0] = results[0].reshape(v.shape())?;
        Ok(results)
    })
}
