//! BERT's embedding layer, as ONNX Runtime's optimizer fuses it.

use crate::ops::common::MICROSOFT;
use crate::ops::prelude::*;
use crate::ops::quant::int8_weights::BYTE;
use crate::ops::quant::operand::Quantization;

pub const OPERATORS: &[Operator] = &[
    op("EmbedLayerNormalization", 1.., |node| {
        let position_ids = node.optional_tensor(8, INDEX)?;
        // It only says whether the second output exists.
        node.ignore_attr("mask_index_type");
        embed_and_normalize(node, Table::floats, position_ids)
    })
    .domain(MICROSOFT),
    op("QEmbedLayerNormalization", 1.., |node| embed_and_normalize(node, Table::quantized, None))
        .domain(MICROSOFT),
];

/// Weights that may be 8-bit, in which case only the rows that are used become floats.
#[derive(Clone, Copy)]
struct Table {
    stored: Operand<Array>,
    quantization: Option<Quantization>,
}

impl Table {
    fn floats(node: &mut Binder, index: usize) -> Result<Self> {
        Ok(Self { stored: node.tensor(index, FLOAT)?, quantization: None })
    }

    /// The five tables' scales follow the mask, and then their zero points do.
    fn quantized(node: &mut Binder, index: usize) -> Result<Self> {
        let quantization = Quantization::new(node, index + 6, index + 11, node.dtype(index)?)?;
        Ok(Self { stored: node.tensor(index, BYTE)?, quantization: Some(quantization) })
    }

    /// Some of the stored elements as floats.
    fn decode(self, frame: &Frame, part: &Array) -> Result<Array> {
        match self.quantization {
            Some(quantization) => quantization.dequantize(frame, part),
            None => Ok(part.clone()),
        }
    }

    /// Unlike in Gather, a negative id is an error.
    fn look_up(self, frame: &Frame, ids: &Array) -> Result<Array> {
        let table = &frame[self.stored];
        let [rows, _] = table.dims()?;
        self.decode(frame, &table.take(&ids.within(0..=rows - 1, "id")?, 0)?)
    }
}

fn embed_and_normalize(
    node: &mut Binder,
    table: fn(&mut Binder, usize) -> Result<Table>,
    position_ids: Option<Operand<Array>>,
) -> Bound {
    let ids = node.tensor(0, INDEX)?;
    let words = table(node, 2)?;
    let positions = table(node, 3)?;
    let segment_ids = node.optional_tensor(1, INDEX)?;
    let segments = node.optional(4, table)?;
    ensure!(segment_ids.is_some() == segments.is_some(), "segment ids and their table must come together");
    let gain = table(node, 5)?;
    let bias = table(node, 6)?;
    let mask = node.optional_tensor(7, INDEX)?;
    let epsilon = node.attr_or("epsilon", 1e-12)?;
    let wants_more = node.wants_output(1) | node.wants_output(2);
    node.computes(move |frame| {
        let ids = &frame[ids];
        let [batch, length] = ids.dims()?;
        let [_, width] = frame[words.stored].dims()?;
        let [limit, _] = frame[positions.stored].dims()?;
        for other in [segment_ids, mask].into_iter().flatten().map(|other| &frame[other]) {
            ensure!(other.shape() == ids.shape(), "{other} does not have the shape of the ids {ids}");
        }
        for table in [Some(positions), segments].into_iter().flatten().map(|table| &frame[table.stored]) {
            ensure!(table.dim(-1)? == width, "the table {table} is not {width} wide");
        }
        let placed = match frame.get(position_ids) {
            Some(given) => {
                let fits = given.shape() == ids.shape() || given.shape() == [1, length];
                ensure!(fits, "the position ids {given} do not fit the ids {ids}");
                positions.look_up(frame, given)?
            }
            None => {
                ensure!(length <= limit, "{length} tokens are more than the {limit} positions");
                positions.decode(frame, &frame[positions.stored].slice_axis(0, Span::new(0, length))?)?
            }
        };
        let mut sum = words.look_up(frame, ids)?.add(placed)?;
        if let Some((table, ids)) = segments.zip(frame.get(segment_ids)) {
            sum = sum.add(table.look_up(frame, ids)?)?;
        }
        let gain = &gain.decode(frame, &frame[gain.stored])?;
        let bias = &bias.decode(frame, &frame[bias.stored])?;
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
