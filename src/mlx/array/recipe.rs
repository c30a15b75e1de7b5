//! What a deferred array holds in place of MLX's handle.

use std::any::Any;

use anyhow::Result;

use crate::ir::DType;
use crate::mlx::Array;

/// How to make an array.
pub(in crate::mlx) trait Recipe: Any {
    /// Gives a new array, and counts nothing. Whatever could be wrong with the operands has been checked.
    fn build(self: Box<Self>, dims: &[i64], dtype: DType) -> Result<Array>;
}

impl<F: FnOnce() -> Result<Array> + 'static> Recipe for F {
    fn build(self: Box<Self>, _: &[i64], _: DType) -> Result<Array> {
        self()
    }
}

pub(super) struct Deferred {
    pub recipe: Box<dyn Recipe>,
    /// How many of its bytes have been counted, unless it is a view. The rest are when it is built.
    pub counted: Option<usize>,
}
