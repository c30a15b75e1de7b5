//! What the planner decides.

use super::dataflow::SizeClass;
use crate::ir::ValueId;

/// An update that may overwrite its operand, because nothing reads those bytes afterwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InPlace {
    pub operand: ValueId,
    pub result: ValueId,
    /// Earlier steps read the same bytes, so they have to be scheduled first.
    pub after_readers: bool,
}

/// The few views that are all that keeps a root's bytes alive.
#[derive(Clone, Debug, PartialEq)]
pub struct Detach {
    pub root: ValueId,
    pub views: Vec<ValueId>,
}

#[derive(Clone, Debug, Default)]
pub struct StepPlan {
    /// The host computes the step, unless an operand whose size was not declared turns out too large.
    pub on_host: bool,
    /// The host reads a result, or something computed from it, so the device's work means a read-back.
    pub feeds_host: bool,
    pub in_place: Vec<InPlace>,
    /// Operands that are views of computed roots, if the results are to own their bytes. A result that is
    /// one of these has to be copied, or it would keep alive a root that the plan frees.
    pub view_operands: Vec<ValueId>,
    /// Handles to drop after the step.
    pub release: Vec<ValueId>,
    /// Roots whose bytes nothing needs after the step.
    pub free: Vec<ValueId>,
    /// Views to copy after the step, if [`worth_detaching`].
    pub detach: Vec<Detach>,
    /// Few roots are live after the step, so it is a good place to start evaluating.
    pub cut: bool,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub steps: Vec<StepPlan>,
    /// For each value, the one that owns its bytes.
    pub roots: Vec<ValueId>,
    /// Roots in the caller's memory. MLX overwrites a buffer that nobody else holds, so these are
    /// held until the device is done.
    pub pinned: Vec<ValueId>,
    /// Inputs that shape arithmetic starts from.
    pub host_inputs: Vec<ValueId>,
    /// Values that the host needs and only the device can compute.
    pub read_backs: Vec<ValueId>,
}

impl StepPlan {
    /// The one rule on sizes. The planner applies it to those that the graph declares, and a run to the rest.
    pub fn host_takes(&self, operand: SizeClass) -> bool {
        operand == SizeClass::Small || operand == SizeClass::WorthAReadBack && self.feeds_host
    }
}
