//! Arithmetic on the dimensions of tensors, as one expression.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeOperator {
    Add,
    Sub,
    Mul,
    /// It truncates toward zero.
    Div,
    /// It gives one or zero.
    Equal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Size {
    Known(i64),
    /// A negative axis counts from the end.
    Dim {
        tensor: usize,
        axis: i64,
    },
    Binary(SizeOperator, Arc<[Size; 2]>),
    /// The second unless the first is zero, and then the third.
    Choice(Arc<[Size; 3]>),
}

impl Size {
    /// Exports compare every entry of an Expand's target with -1, which is decided here.
    pub fn binary(operator: SizeOperator, operands: [Self; 2]) -> Self {
        match (operator, &operands) {
            (SizeOperator::Equal, [Self::Known(a), Self::Known(b)]) => Self::Known((a == b).into()),
            (SizeOperator::Equal, [Self::Dim { .. }, Self::Known(..0)]) => Self::Known(0),
            _ => Self::Binary(operator, operands.into()),
        }
    }

    pub fn choice([condition, then, otherwise]: [Self; 3]) -> Self {
        match condition {
            Self::Known(0) => otherwise,
            Self::Known(_) => then,
            _ => Self::Choice([condition, then, otherwise].into()),
        }
    }

    fn operands(&self) -> &[Self] {
        match self {
            Self::Known(_) | Self::Dim { .. } => &[],
            Self::Binary(_, operands) => &**operands,
            Self::Choice(operands) => &**operands,
        }
    }

    /// How many terms it takes to evaluate.
    pub fn terms(&self) -> usize {
        1 + self.operands().iter().map(Self::terms).sum::<usize>()
    }

    /// The same expression, with another number for each tensor.
    pub fn renumbered(&self, number: &mut impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Known(_) => self.clone(),
            &Self::Dim { tensor, axis } => Self::Dim { tensor: number(tensor), axis },
            Self::Binary(operator, operands) => {
                Self::Binary(*operator, operands.each_ref().map(|one| one.renumbered(number)).into())
            }
            Self::Choice(operands) => {
                Self::Choice(operands.each_ref().map(|one| one.renumbered(number)).into())
            }
        }
    }

    /// Overflow wraps, as it does in int64 tensors.
    pub fn evaluate<'a>(&self, shape_of: &impl Fn(usize) -> &'a [i64]) -> Result<i64> {
        let operand = |index: usize| self.operands()[index].evaluate(shape_of);
        Ok(match *self {
            Self::Known(value) => value,
            Self::Dim { tensor, axis } => {
                let dims = shape_of(tensor);
                dims[shape::axis(axis, dims.len())?]
            }
            Self::Binary(SizeOperator::Add, _) => operand(0)?.wrapping_add(operand(1)?),
            Self::Binary(SizeOperator::Sub, _) => operand(0)?.wrapping_sub(operand(1)?),
            Self::Binary(SizeOperator::Mul, _) => operand(0)?.wrapping_mul(operand(1)?),
            Self::Binary(SizeOperator::Div, _) => {
                let divisor = Some(operand(1)?).filter(|&divisor| divisor != 0);
                operand(0)?.wrapping_div(divisor.context("integer division by zero")?)
            }
            Self::Binary(SizeOperator::Equal, _) => (operand(0)? == operand(1)?).into(),
            Self::Choice(_) => operand(if operand(0)? != 0 { 1 } else { 2 })?,
        })
    }
}
