//! BERT's embedding layer, as ONNX Runtime's optimizer fuses it.

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] =
    &[op("EmbedLayerNormalization", 1.., embed_layer_normalization).domain("com.microsoft")];

/// Unlike in Gather, a negative id is an error.
fn look_up(table: &Array, ids: &Array) -> Result<Array> {
    let [rows, _] = table.dims()?;
    table.take(&ids.within(0..=rows - 1, "id")?, 0)
}

fn embed_layer_normalization(node: &mut Binder) -> Bound {
    let ids = node.tensor(0, INDEX)?;
    let words = node.tensor(2, FLOAT)?;
    let positions = node.tensor(3, FLOAT)?;
    let segment_ids = node.optional_tensor(1, INDEX)?;
    let segments = node.optional_tensor(4, FLOAT)?;
    ensure!(segment_ids.is_some() == segments.is_some(), "segment ids and their table must come together");
    let gain = node.tensor(5, FLOAT)?;
    let bias = node.tensor(6, FLOAT)?;
    let mask = node.optional_tensor(7, INDEX)?;
    let position_ids = node.optional_tensor(8, INDEX)?;
    let epsilon = node.attr_or("epsilon", 1e-12)?;
    // It only says whether the second output exists.
    node.ignore_attr("mask_index_type");
    let wants_more = node.wants_output(1) | node.wants_output(2);
    node.computes(move |frame| {
        let ids = &frame[ids];
        let words = &frame[words];
        let positions = &frame[positions];
        let [batch, length] = ids.dims()?;
        let [_, width] = words.dims()?;
        let [limit, _] = positions.dims()?;
        for other in [segment_ids, mask].into_iter().flatten().map(|other| &frame[other]) {
            ensure!(other.shape() == ids.shape(), "{other} does not have the shape of the ids {ids}");
        }
        for table in [Some(positions), frame.get(segments)].into_iter().flatten() {
            ensure!(table.dim(-1)? == width, "the table {table} is not {width} wide");
        }
        let placed = match frame.get(position_ids) {
            Some(given) => {
                let fits = given.shape() == ids.shape() || given.shape() == [1, length];
                ensure!(fits, "the position ids {given} do not fit the ids {ids}");
                look_up(positions, given)?
            }
            None => {
                ensure!(length <= limit, "{length} tokens are more than the {limit} positions");
                positions.slice_axis(0, Span::new(0, length))?
            }
        };
        let mut sum = look_up(words, ids)?.add(placed)?;
        if let Some((table, ids)) = frame.get(segments).zip(frame.get(segment_ids)) {
            sum = sum.add(look_up(table, ids)?)?;
        }
        let gain = &frame[gain];
        let bias = &frame[bias];
        ensure!(gain.shape() == [width] && bias.shape() == [width], "gamma and beta are not {width} wide");
        let mut results = vec![sum.layer_norm(Some(gain), Some(bias), epsilon)?];
        if wants_more {
            let lengths = match frame.get(mask) {
                Some(mask) => mask.equal(1)?.cast(DType::I32)?.reduce(Reduction::Sum, &[1], false)?,
                None => Array::full(&[batch], DType::I32, 0)?,
            };
            results.extend([lengths, sum]);
        }
        Ok(results)
    })
}
