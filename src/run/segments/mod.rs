//! Stretches of steps that are compiled once and then replayed.

pub mod builder;
pub mod cache;
mod history;
mod segment;
