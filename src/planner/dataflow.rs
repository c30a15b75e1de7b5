//! The computation to plan, as values and the steps between them.

use super::view_map::ViewMap;
use crate::ir::{DType, Tensor, ValueId, shape};

/// What a step needs of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Its elements, on the device.
    Data,
    /// Its elements, on the host.
    Host,
    /// Its shape alone, which outlives its bytes.
    Shape,
}

#[derive(Clone, Debug, Default)]
pub struct Step {
    pub reads: Vec<(ValueId, Access)>,
    pub writes: Vec<ValueId>,
    /// Whether the host can evaluate the step, given small operands.
    pub host_capable: bool,
    /// Operands, each with a result that is that operand with some elements replaced.
    pub updates: Vec<(ValueId, ValueId)>,
}

/// The computation to plan. Values that are neither inputs nor written by a step are constants.
#[derive(Clone, Debug, Default)]
pub struct Dataflow {
    pub value_count: usize,
    pub steps: Vec<Step>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub views: ViewMap,
    /// The size of each value that has a known one. The list may end early.
    pub declared_sizes: Vec<Option<SizeClass>>,
    /// Constants and inputs that may be on the host from the start.
    pub starts_on_host: Vec<ValueId>,
}

impl Step {
    /// The operands whose elements the step needs.
    pub fn uses(&self) -> impl Iterator<Item = ValueId> {
        self.reads.iter().filter(|(_, access)| *access != Access::Shape).map(|&(value, _)| value)
    }
}

/// How a value's size bears on computing with it on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeClass {
    /// It is cheaper there than a kernel is.
    Small,
    /// It is cheaper there than waiting for the device is.
    WorthAReadBack,
    Large,
}

impl SizeClass {
    pub fn of(dtype: DType, dims: &[i64]) -> Self {
        match shape::element_count(dims) {
            Ok(count) if count <= Tensor::SMALL => Self::Small,
            Ok(count) if count <= Tensor::WORTH_A_READ_BACK && !dtype.is_float() => Self::WorthAReadBack,
            _ => Self::Large,
        }
    }
}
