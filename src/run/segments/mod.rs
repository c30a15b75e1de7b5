//! Stretches of steps that are traced once and then replayed.

pub mod cache;
pub mod segment;
