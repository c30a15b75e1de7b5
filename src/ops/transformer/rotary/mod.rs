//! Rotary position embedding.

pub mod multimodal;
pub mod operators;
pub mod rotation;
