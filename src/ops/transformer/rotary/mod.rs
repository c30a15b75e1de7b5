//! Rotary position embedding.

pub mod operators;
pub mod rotation;
