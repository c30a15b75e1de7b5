//! What building part of a graph leaves to the run, besides the arrays themselves.

use crate::mlx::Array;

#[derive(Default)]
pub struct Work {
    /// The MLX calls that launch a kernel.
    pub kernels: u64,
    pub read_backs: u64,
    pub allocations: Allocations,
    /// The run evaluates these along with its results.
    pub checks: Vec<Check>,
    pub effects: Effects,
}

/// What the kernels will allocate, for their results or for their own use.
#[derive(Clone, Copy, Default)]
pub struct Allocations {
    pub total_bytes: u64,
    pub largest_bytes: u64,
}

/// A failure that shows only once the graph is evaluated. The graph itself stays harmless.
pub struct Check {
    /// Booleans, of which any that is true means failure.
    pub failed: Array,
    pub message: String,
}

/// What building did besides adding to the graph. A replay would do none of it again.
#[derive(Clone, Copy, Default)]
pub struct Effects {
    /// It evaluated something, or drew a random key.
    pub is_unrepeatable: bool,
    /// It looked at elements that the host supplied.
    pub read_host_elements: bool,
    /// The bytes that the host supplied, which a compiled graph would keep.
    pub supplied_bytes: usize,
}
