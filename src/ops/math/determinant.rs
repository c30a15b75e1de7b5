//! Determinants.

use crate::ops::common::unary;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[op("Det", 11.., |node| unary(node, FLOAT, Array::determinant))];
