//! Binding: an operator's function reads a node and returns a closure, or refuses it with a reason.
//!
//! Claiming binds and discards, and compiling binds and keeps, so no separate check of support exists.

mod attribute;
mod binder;
mod frame;
mod lowering;
pub mod types;

pub use binder::{Bind, Binder, Rules};
pub use frame::{BodyOperand, Datum, Entry, Frame, Operand, RunBody};
pub use lowering::{Bound, BoundBody, Lowering, Need, Preparation, Source};
