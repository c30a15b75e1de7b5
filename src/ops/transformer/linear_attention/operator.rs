//! The two `LinearAttention` operators.

use super::recurrence::Tokens;
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, positive};
use crate::ops::nn::state_window::StateWindow;
use crate::ops::prelude::*;
use crate::ops::transformer::attention::core::scale_attribute;
use crate::ops::transformer::heads::{merge_heads, split_heads};

pub const OPERATORS: &[Operator] = &[
    op("LinearAttention", 27.., linear_attention),
    op("LinearAttention", 1.., linear_attention).domain(MICROSOFT),
];

/// `[batch, length, count * size]` as [`Tokens`] has it for `heads` states. Neighbours share a head of
/// `x` if it has fewer, and each gets a group if it has more.
fn by_state(x: &Array, count: i64, heads: i64) -> Result<Array> {
    let split = split_heads(&x.widen()?, count)?;
    ensure!(count % heads == 0 || heads % count == 0, "{count} heads of {x} do not fit {heads} states");
    let [batch, _, length, size] = split.dims()?;
    let shared = split.repeat_axis(1, 1, (heads / count).max(1))?;
    shared.reshape(&[batch, heads, (count / heads).max(1), length, size])
}

fn linear_attention(node: &mut Binder) -> Bound {
    let q = node.tensor(0, UP_TO_FLOAT32)?;
    let k = node.tensor(1, UP_TO_FLOAT32)?;
    let v = node.tensor(2, UP_TO_FLOAT32)?;
    let past = node.optional_tensor(3, UP_TO_FLOAT32)?;
    let (is_gated, is_delta) = Tokens::update_rule(node)?;
    let decays = is_gated.then(|| node.tensor(4, UP_TO_FLOAT32)).transpose()?;
    let rates = is_delta.then(|| node.tensor(5, UP_TO_FLOAT32)).transpose()?;
    (4..=5).for_each(|index| node.ignore_input(index));
    let query_heads = positive(node, "q_num_heads")?;
    let heads = positive(node, "kv_num_heads")?;
    ensure!(
        query_heads % heads == 0 || heads % query_heads == 0,
        "{query_heads} query heads do not fit {heads} states"
    );
    let scale = scale_attribute(node)?;
    let window = StateWindow::bind(node)?;
    node.ignore_attr("chunk_size");
    node.wants_output(1);

    let lowering = node.computes(move |frame| {
        let [batch, length, _] = frame[q].dims()?;
        for x in [Some(k), Some(v), decays, rates].into_iter().flatten().map(|x| &frame[x]) {
            ensure!(x.dims::<3>()?[..2] == [batch, length], "{x} does not have the tokens of {}", frame[q]);
        }
        let queries = by_state(&frame[q], query_heads, heads)?;
        let size = queries.dim(4)?;
        let key_width = frame[k].dim(2)?;
        let fits = size > 0 && key_width > 0 && key_width % size == 0 && key_width / size <= heads;
        ensure!(fits, "the keys {} do not fit {heads} states for heads of {size}", frame[k]);
        let decays = frame.get(decays).map(|decays| {
            let fits = [heads, heads * size].contains(&decays.dim(2)?);
            ensure!(fits, "the decay {decays} is neither by head nor by element of a key");
            by_state(decays, heads, heads)
        });
        let rates = frame.get(rates).map(|rates| {
            ensure!([1, heads].contains(&rates.dim(2)?), "beta {rates} is neither one number nor by head");
            by_state(rates, rates.dim(2)?, heads)
        });
        let tokens = Tokens {
            queries,
            keys: by_state(&frame[k], key_width / size, heads)?,
            values: by_state(&frame[v], heads, heads)?,
            decays: decays.transpose()?,
            rates: rates.transpose()?,
            scale: scale.unwrap_or(1.0 / (size as f32).sqrt()),
        };
        let first =
            window.latest(frame.get(past), &[batch, heads, size, tokens.values.dim(4)?], DType::F32)?;

        let mut states = vec![first.widen()?];
        let mut outputs = Vec::new();
        let mut start = 0;
        for end in window.ends(length) {
            let (output, state) =
                tokens.slice(Span::new(start, end - start))?.run(&states[states.len() - 1])?;
            outputs.push(output);
            states.push(state);
            start = end;
        }
        let y = Array::concat(&outputs.iter().collect_vec(), 3)?;
        let y = y.reshape(&[batch, heads.max(query_heads), length, y.dim(4)?])?;
        Ok(vec![merge_heads(&y)?, window.stacked(&states[1..])?])
    })?;
    Ok(match past {
        Some(past) => lowering.updating(past, 1),
        None => lowering,
    })
}
