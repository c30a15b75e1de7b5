//! The mean and the variance of each column, in one or two dispatches where MLX's operations take five.

use anyhow::Result;

use super::kernel::{Dispatch, LANES};
use crate::ir::{DType, Tensor};
use crate::mlx::Array;

/// The columns of one threadgroup, whose neighbouring threads then read neighbouring elements.
const WIDTH: i64 = 16;

/// Longer columns are split into parts of at least this many rows, so that all of the GPU's cores have work.
const LEAST_ROWS: i64 = 512;

/// It is far below the rows of a part, so no part is empty.
const MOST_PARTS: i64 = 64;

/// `dims` is `[batch, rows, columns]`.
pub fn takes(dims: [i64; 3]) -> bool {
    dims[2] >= WIDTH / 2 && (1..=i32::MAX.into()).contains(&dims.iter().product::<i64>())
}

/// The means and the variances of float32 `[batch, rows, columns]`, each `[batch, 1, columns]`.
pub fn run(x: &Array) -> Result<Vec<Array>> {
    let [batch, rows, columns] = x.dims()?;
    let parts = (rows / LEAST_ROWS).clamp(1, MOST_PARTS);
    let by_part = [batch, parts, columns];
    let measure = Dispatch {
        name: c"moments",
        body: include_str!("moments.metal"),
        constants: &[(c"LANES", LANES as i32), (c"WIDTH", WIDTH as i32)],
        inputs: &[(c"x", x)],
        outputs: &[(c"means", DType::F32, &by_part), (c"variances", DType::F32, &by_part)],
        groups: [(columns + WIDTH - 1) / WIDTH, parts, batch],
    };
    let moments = measure.launch()?;
    if parts == 1 {
        return Ok(moments);
    }
    let whole = [batch, 1, columns];
    let rows = Array::from_tensor(&Tensor::vector(DType::I32, [rows]))?;
    let pool = Dispatch {
        name: c"pool_moments",
        body: include_str!("pool_moments.metal"),
        constants: &[],
        inputs: &[(c"part_means", &moments[0]), (c"part_variances", &moments[1]), (c"rows", &rows)],
        outputs: &[(c"means", DType::F32, &whole), (c"variances", DType::F32, &whole)],
        groups: [(columns + LANES - 1) / LANES, 1, batch],
    };
    pool.launch()
}
