//! Graphs that MLX traces once, and fuses on a GPU.

mod closure;
pub mod formula;
pub mod graph;
pub mod limits;
