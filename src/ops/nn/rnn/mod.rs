//! Recurrent layers.

pub mod cells;
pub mod layer;
