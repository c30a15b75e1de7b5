//! Decides who owns each buffer and for how long. Pure: it knows no MLX and no operator names.
//!
//! MLX counts references and pools buffers, so a plan assigns no addresses. It folds each view into
//! the root that owns its bytes, and from the roots' lifetimes tells the executor what to release,
//! pin, update in place, detach, and where to cut.

mod cuts;
mod footprint;
mod lifetime;
mod order;
mod placement;
#[cfg(test)]
mod tests;
mod view_map;

pub use footprint::{Buffer, Footprint, Sizes, Timeline, worth_detaching};
pub use order::order;
pub use view_map::ViewMap;

/// Values are numbered from zero, and each is written once.
pub type ValueId = usize;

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
    /// Constants and inputs that may be on the host from the start.
    pub starts_on_host: Vec<ValueId>,
}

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
    /// Evaluate on the host if the operands are there and small.
    pub on_host: bool,
    /// The host reads a result, or something computed from it, so the device's work means a read-back.
    pub feeds_host: bool,
    pub in_place: Vec<InPlace>,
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

impl Plan {
    pub fn new(flow: &Dataflow) -> Self {
        let mut plan = Self {
            steps: vec![StepPlan::default(); flow.steps.len()],
            roots: flow.views.fold(flow.value_count),
            pinned: flow.inputs.clone(),
            host_inputs: Vec::new(),
            read_backs: Vec::new(),
        };
        placement::assign(flow, &mut plan);
        let live_roots = lifetime::assign(flow, &mut plan);
        cuts::assign(&live_roots, &mut plan);
        plan
    }
}

impl Step {
    /// The operands whose elements the step needs.
    pub fn uses(&self) -> impl Iterator<Item = ValueId> {
        self.reads.iter().filter(|(_, access)| *access != Access::Shape).map(|&(value, _)| value)
    }
}
