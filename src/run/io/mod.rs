//! A partition's inputs and outputs, which lie in the caller's memory.

pub mod inputs;
pub mod outputs;
mod overlap;
pub mod plan;
