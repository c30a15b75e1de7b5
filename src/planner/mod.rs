//! Decides who owns each buffer and for how long. Pure: it knows no MLX and no operator names.
//!
//! MLX counts references and pools buffers, so a plan assigns no addresses. It folds each view into
//! the root that owns its bytes, and from the roots' lifetimes tells the executor what to release,
//! pin, update in place, detach, and where to cut.

mod cuts;
mod dataflow;
mod footprint;
mod lifetime;
mod order;
mod passes;
mod placement;
mod plan;
#[cfg(test)]
mod tests;
mod view_map;

pub use crate::ir::ValueId;
pub use dataflow::{Access, Dataflow, SizeClass, Step};
pub use footprint::{Buffer, Footprint, Sizes, Timeline, worth_detaching};
pub use order::order;
pub use plan::{Detach, InPlace, Plan, StepPlan};
pub use view_map::ViewMap;
