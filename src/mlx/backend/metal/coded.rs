//! A few rows times weights that are codes in a table, without expanding the weights in memory.

use anyhow::Result;

use super::kernel::{Dispatch, LANES};
use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::ops::parameters::CodedMatrix;

/// Each row of `x` reads all the codes. Past this many, expanding them once moves fewer bytes.
const MOST_TOKENS: i64 = 8;

/// The rows of the weights that a threadgroup takes.
const ROWS: i64 = 8;

pub fn takes(weights: &CodedMatrix, x: &Array) -> bool {
    let fits_indices = (weights.bytes.size() * 2).max(x.size()) < i32::MAX as usize / MOST_TOKENS as usize;
    x.shape()[0] <= MOST_TOKENS && fits_indices
}

/// The kernel checks nothing itself. `x` is a float32 matrix.
pub fn run(weights: &CodedMatrix, x: &Array) -> Result<Vec<Array>> {
    let tokens = x.dim(0)?;
    let rows = weights.bytes.dim(0)?;
    let dispatch = Dispatch {
        name: c"coded",
        body: include_str!("coded.metal"),
        constants: &[
            (c"LANES", LANES as i32),
            (c"ROWS", ROWS as i32),
            (c"PER_BYTE", weights.table.dim(1)? as i32),
            (c"BLOCK", i32::try_from(weights.block)?),
        ],
        inputs: &[
            (c"x", x),
            (c"bytes", &weights.bytes),
            (c"table", &weights.table),
            (c"scales", &weights.scales),
        ],
        outputs: &[(c"y", DType::F32, &[tokens, rows])],
        groups: [(rows + ROWS - 1) / ROWS, tokens, 1],
    };
    dispatch.launch()
}
