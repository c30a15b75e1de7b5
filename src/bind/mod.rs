//! Binding: an operator's function reads a node and returns a closure, or refuses it with a reason.
//!
//! Claiming binds and discards, and compiling binds and keeps, so no separate check of support exists.

mod attribute;
mod binder;
mod datum;
mod frame;
mod lowering;
mod on_cpu;
pub mod types;

pub use binder::{Bind, Binder, Rules};
pub use datum::Datum;
pub use frame::{BodyOperand, Entry, Frame, Operand, RunBody};
pub use lowering::{Bound, BoundBody, Lowering, Need, Preparation, Source};
