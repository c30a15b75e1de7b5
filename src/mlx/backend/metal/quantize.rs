//! Dynamic quantization in two dispatches, where MLX's reductions and formulas take ten.

use anyhow::Result;

use super::kernel::{Dispatch, LANES};
use crate::ir::DType;
use crate::mlx::Array;

/// Every thread of the second kernel reads this many ranges.
const MOST_RANGES: i64 = 64;

/// A thread takes about this many elements, which pays for its reading the ranges.
const SHARE: i64 = 16;

pub fn takes(x: &Array) -> bool {
    x.dtype() == DType::F32 && (1..=i32::MAX as usize).contains(&x.size())
}

/// The uint8 codes, their scale and their zero point.
pub fn run(x: &Array) -> Result<Vec<Array>> {
    let flat = x.reshape(&[-1])?;
    let groups = (flat.dim(0)? + LANES * SHARE - 1) / (LANES * SHARE);
    let range_count = groups.min(MOST_RANGES);
    let find_ranges = Dispatch {
        name: c"range",
        body: include_str!("range.metal"),
        constants: &[(c"LANES", LANES as i32)],
        inputs: &[(c"x", &flat)],
        outputs: &[(c"ranges", DType::F32, &[range_count, 2])],
        groups: [range_count, 1, 1],
    };
    let ranges = find_ranges.launch()?;
    let quantize = Dispatch {
        name: c"quantize",
        body: include_str!("quantize.metal"),
        constants: &[],
        inputs: &[(c"x", &flat), (c"ranges", &ranges[0])],
        outputs: &[(c"codes", DType::U8, x.shape()), (c"scale", DType::F32, &[]), (c"zero", DType::U8, &[])],
        groups: [groups, 1, 1],
    };
    quantize.launch()
}
