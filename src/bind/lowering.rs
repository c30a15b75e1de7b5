//! What binding a node yields: its operands, and the closure that builds its results.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::{Datum, Frame, Operand};
use crate::ir::{Body, Constant, Tensor, ValueId};
use crate::mlx::Array;

/// A lowering, or the reason why the node is refused.
pub type Bound = Result<Lowering>;

pub type Preparation = Rc<dyn Fn(&[Array]) -> Result<Array>>;
type Build = Box<dyn Fn(&Frame) -> Result<Vec<Datum>>>;
type Evaluate = Box<dyn Fn(&Frame) -> Option<Tensor>>;

/// Where an operand comes from.
#[derive(Clone)]
pub enum Source {
    Value(ValueId),
    Constant(Arc<Constant>),
    /// A constant's bytes as ONNX stores them, as a uint8 vector.
    Packed(Arc<Constant>),
    /// Made from other operands: at load if they are all constant. `key` tells apart different
    /// preparations of the same ones.
    Prepared {
        from: Vec<Source>,
        key: String,
        make: Preparation,
    },
}

/// The form in which the closure takes an operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Array,
    Ints,
    Floats,
    Tensor,
    Shape,
    /// Wherever it is, to be handed to a body.
    Datum,
}

pub struct BoundBody {
    pub body: Arc<Body>,
    pub lowerings: Vec<Lowering>,
}

pub struct Lowering {
    /// `None` where a preparation took the operand's place.
    pub operands: Vec<Option<(Source, Need)>>,
    /// One result for each output, up to the last that is consumed.
    pub build: Build,
    pub host: Option<Evaluate>,
    /// The operand whose bytes the results may share.
    pub view_of: Option<usize>,
    /// The results are containers that hold on to the operands.
    pub holds_operands: bool,
    /// Operands, each with the output that is that operand with some elements replaced.
    pub updates: Vec<(usize, usize)>,
    pub bodies: Vec<BoundBody>,
}

impl Lowering {
    pub(super) fn new<R: Results>(build: impl Fn(&Frame) -> Result<R> + 'static) -> Self {
        let build = Box::new(move |frame: &Frame| build(frame).map(Results::into_data));
        Self {
            operands: Vec::new(),
            build,
            host: None,
            view_of: None,
            holds_operands: false,
            updates: Vec::new(),
            bodies: Vec::new(),
        }
    }

    /// Lets the host compute the one result when the operands are small and already there. It reads
    /// them with [`Frame::host`]. `None` leaves the node to MLX, which also reports any error.
    pub fn or_on_host(self, evaluate: impl Fn(&Frame) -> Option<Tensor> + 'static) -> Self {
        Self { host: Some(Box::new(evaluate)), ..self }
    }

    /// Declares that the result is a container, which keeps the operands' bytes alive.
    pub fn holding_operands(self) -> Self {
        Self { holds_operands: true, ..self }
    }

    /// Declares that `output` is `operand` with some elements replaced, so the plan may let MLX write
    /// in place, even into a buffer that the caller bound to both.
    pub fn updating(mut self, operand: Operand<Array>, output: usize) -> Self {
        self.updates.push((operand.index(), output));
        self
    }
}

/// What a closure may return.
pub trait Results {
    fn into_data(self) -> Vec<Datum>;
}

impl<T: Into<Datum>> Results for T {
    fn into_data(self) -> Vec<Datum> {
        vec![self.into()]
    }
}

impl<T: Into<Datum>> Results for Vec<T> {
    fn into_data(self) -> Vec<Datum> {
        self.into_iter().map(Into::into).collect()
    }
}
