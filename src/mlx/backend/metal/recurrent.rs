//! All the steps of a recurrent layer in one dispatch.

use anyhow::Result;

use super::kernel::Dispatch;
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::ops::parameters::{Cell, RecurrentLayer};

/// The kernel keeps three vectors of this size in threadgroup memory.
const MOST_HIDDEN: i64 = 1024;

/// One of the GPU's cores takes each row, and macOS ends a dispatch that keeps the GPU for seconds.
const MOST_MULTIPLICATIONS_FOR_A_CORE: i64 = 1 << 34;
const FEWEST_CORES: i64 = 7;

/// Whether the kernel takes this layer.
pub fn takes(layer: &RecurrentLayer) -> Result<bool> {
    let projected = &layer.sequences.projected;
    let [directions, steps, batch, width] = projected.dims()?;
    let hidden = layer.weights.dim(1)?;
    let fits_indices = (1..=i32::MAX as usize).contains(&projected.size());
    if projected.dtype() != DType::F32 || !fits_indices || hidden > MOST_HIDDEN {
        return Ok(false);
    }
    let rows_for_a_core = (directions * batch + FEWEST_CORES - 1) / FEWEST_CORES;
    Ok(rows_for_a_core * steps * width * hidden <= MOST_MULTIPLICATIONS_FOR_A_CORE)
}

/// The hidden states as `[steps, directions, batch, hidden]`, and then each last state.
pub fn run(layer: &RecurrentLayer) -> Result<Vec<Array>> {
    let sequences = &layer.sequences;
    let [directions, steps, batch, _] = sequences.projected.dims()?;
    let state_dims = [directions, batch, layer.weights.dim(1)?];
    let lengths = match &sequences.lengths {
        Some(lengths) => lengths.reshape(&[batch])?.cast(DType::I32)?,
        None => Array::table(batch, |_| steps)?,
    };
    let first_hidden = sequences.initial[0].dense()?;
    // An operand that this kind of cell does not read still needs a buffer.
    let first_cell = sequences.initial.get(1).unwrap_or(&first_hidden);
    let (cell, bias) = match &layer.cell {
        Cell::Rnn => (0, &layer.weights),
        Cell::Gru => (1, &layer.weights),
        Cell::GruResetLast { bias } => (2, bias),
        Cell::Lstm => (3, &layer.weights),
    };
    let dispatch = Dispatch {
        name: c"recurrent",
        body: include_str!("recurrent.metal"),
        constants: &[
            (c"CELL", cell),
            (c"FIRST_IS_BACKWARD", sequences.backward[0].into()),
            // The pieces of a long sequence come turned, so that even a second direction runs forward.
            (c"LAST_IS_BACKWARD", sequences.backward[directions as usize - 1].into()),
            (c"MOST_HIDDEN", MOST_HIDDEN as i32),
        ],
        inputs: &[
            (c"projected", &sequences.projected),
            (c"weights", &layer.weights),
            (c"bias", bias),
            (c"first_hidden", &first_hidden),
            (c"first_cell", first_cell),
            (c"lengths", &lengths),
        ],
        outputs: &[
            (c"history", DType::F32, &[steps, directions, batch, state_dims[2]]),
            (c"last_hidden", DType::F32, &state_dims),
            (c"last_cell", DType::F32, &state_dims),
        ],
        groups: [1, batch, directions],
    };
    let mut results = dispatch.launch()?;
    results.truncate(1 + sequences.initial.len());
    Ok(results)
}
