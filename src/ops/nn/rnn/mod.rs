//! Recurrent layers.

pub mod cells;
pub mod unroll;
