//! A node's operands during one run.

use std::marker::PhantomData;
use std::ops::Index;

use anyhow::Result;

use super::datum::Datum;
use crate::ir::{Shape, Tensor};
use crate::mlx::Array;

/// A ticket from the [`Binder`](super::Binder) that a [`Frame`] redeems for a `T`.
pub struct Operand<T>(usize, PhantomData<T>);

impl<T> Clone for Operand<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Operand<T> {}

impl<T> Operand<T> {
    pub(super) fn new(index: usize) -> Self {
        Self(index, PhantomData)
    }

    pub(super) fn index(self) -> usize {
        self.0
    }
}

/// A bound branch or loop body, with the values that it captures.
pub struct BodyOperand {
    pub(super) index: usize,
    pub(super) captures: Vec<Operand<Datum>>,
}

/// Runs the body at an index of the node being built.
pub trait RunBody {
    fn run_body(&self, index: usize, inputs: Vec<Datum>) -> Result<Vec<Datum>>;

    /// Hears of an array that is kept until the node ends, so that it is evaluated along the way.
    fn keep(&self, _: &Array) {}
}

#[derive(Clone)]
pub enum Entry {
    Array(Array),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Shape(Shape),
    /// Also stands for a `Tensor`, and on the host for an `Array`.
    Datum(Datum),
    Absent,
}

pub struct Frame<'a> {
    pub entries: Vec<Entry>,
    pub bodies: &'a dyn RunBody,
}

macro_rules! redeem {
    ($($type:ty: $pattern:pat => $value:expr,)*) => {$(
        impl Index<Operand<$type>> for Frame<'_> {
            type Output = $type;

            fn index(&self, operand: Operand<$type>) -> &$type {
                match &self.entries[operand.0] {
                    $pattern => $value,
                    _ => panic!("an operand was used after it was prepared, or as an array on the host"),
                }
            }
        }
    )*};
}

redeem! {
    Array: Entry::Array(array) => array,
    Vec<i64>: Entry::Ints(ints) => ints,
    Vec<f64>: Entry::Floats(floats) => floats,
    Shape: Entry::Shape(shape) => shape,
    Datum: Entry::Datum(datum) => datum,
    Tensor: Entry::Datum(datum) => datum.on_host().expect("the executor read it back"),
}

impl Frame<'_> {
    /// An optional operand.
    pub fn get<T>(&self, operand: Option<Operand<T>>) -> Option<&T>
    where
        Self: Index<Operand<T>, Output = T>,
    {
        operand.map(|operand| &self[operand])
    }

    /// A tensor operand, inside [`or_on_host`](super::Lowering::or_on_host).
    pub fn host(&self, operand: Operand<Array>) -> &Tensor {
        &self[Operand::<Tensor>::new(operand.0)]
    }

    pub fn run(&self, body: &BodyOperand, mut inputs: Vec<Datum>) -> Result<Vec<Datum>> {
        inputs.extend(body.captures.iter().map(|&capture| self[capture].clone()));
        self.bodies.run_body(body.index, inputs)
    }
}
