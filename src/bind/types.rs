//! Sets of element types that an operand may have.

use crate::ir::DType::{self, *};

pub type Types = fn(DType) -> bool;

/// Every type, narrow ones included: for operators that only move elements.
pub const ANY: Types = |_| true;
/// Every type that MLX computes with.
pub const NATIVE: Types = |dtype| dtype == dtype.carrier();
pub const NUMERIC: Types = |dtype| dtype.is_float() || dtype.is_int();
pub const FLOAT: Types = DType::is_float;
pub const INTEGER: Types = DType::is_int;
pub const INDEX: Types = |dtype| matches!(dtype, I32 | I64);
pub const BOOL: Types = |dtype| dtype == Bool;
