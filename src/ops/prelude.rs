//! What an operator's file imports.

pub use anyhow::{Context, Result, bail, ensure};
pub use itertools::Itertools;

pub use super::operator::{Operator, op};
pub use crate::bind::types::*;
pub use crate::bind::{Binder, Bound, Datum, Frame, Operand};
pub use crate::ir::shape::{self, Span};
pub use crate::ir::{DType, Number, Shape, Tensor};
pub use crate::mlx::{Array, Reduction};
