//! Types, shapes and handles as mlx-c takes them.

use std::ffi::c_int;

use anyhow::{Context, Result};
use smallvec::SmallVec;

use super::size;
use crate::ir::DType;
use crate::sys::mlx::*;

pub(in crate::mlx) type Ints = SmallVec<[c_int; 6]>;

/// A null handle, which mlx-c reads as an operand left out.
pub(in crate::mlx) const ABSENT: mlx_array = mlx_array { ctx: std::ptr::null_mut() };

const DTYPES: [(DType, mlx_dtype); 13] = [
    (DType::F32, MLX_FLOAT32),
    (DType::F16, MLX_FLOAT16),
    (DType::I64, MLX_INT64),
    (DType::I32, MLX_INT32),
    (DType::Bool, MLX_BOOL),
    (DType::BF16, MLX_BFLOAT16),
    (DType::F64, MLX_FLOAT64),
    (DType::U8, MLX_UINT8),
    (DType::I8, MLX_INT8),
    (DType::U16, MLX_UINT16),
    (DType::I16, MLX_INT16),
    (DType::U32, MLX_UINT32),
    (DType::U64, MLX_UINT64),
];

pub(in crate::mlx) fn raw_dtype(dtype: DType) -> mlx_dtype {
    DTYPES.iter().find(|(ours, _)| *ours == dtype.carrier()).expect("every carrier is an MLX type").1
}

/// `None` for a complex type.
pub(in crate::mlx) fn from_raw_dtype(raw: mlx_dtype) -> Option<DType> {
    DTYPES.iter().find(|(_, theirs)| *theirs == raw).map(|&(ours, _)| ours)
}

/// MLX's dimensions and axes have 32 bits.
pub(in crate::mlx) fn narrow(value: i64) -> Result<c_int> {
    value.try_into().ok().with_context(|| format!("{value} is past MLX's limit of 2^31 - 1 for a dimension"))
}

pub(in crate::mlx) fn narrow_all(values: &[i64]) -> Result<Ints> {
    values.iter().map(|&value| narrow(value)).collect()
}

pub(in crate::mlx) fn raw_shape(dims: &[i64]) -> Result<Ints> {
    let raw = narrow_all(dims)?;
    size::countable(dims)?;
    Ok(raw)
}
