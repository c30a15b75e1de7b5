//! What building part of a graph leaves to the run, besides the arrays themselves.

use std::ops::{Add, Sub};

use crate::mlx::Array;

#[derive(Default)]
pub struct Work {
    /// The MLX calls that launch a kernel.
    pub kernels: u64,
    /// Those, and the ones that the counters leave out.
    pub calls: u64,
    /// What is left for the next evaluation to do.
    pub effort: Effort,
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
    /// The most that one piece of a step has taken and given back. It is no part of the total.
    pub piece_bytes: u64,
}

/// A rough measure of the device's time, in multiplications or their equivalent.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Effort(u64);

impl Effort {
    pub fn of_operations(count: u64) -> Self {
        Self(count)
    }

    pub fn of_bytes(count: u64) -> Self {
        Self(count.saturating_mul(50))
    }

    pub fn of_calls(count: u64) -> Self {
        Self(count.saturating_mul(500_000))
    }

    /// How often this fits in `whole`.
    pub fn repeats_in(self, whole: Self) -> u64 {
        whole.0 / self.0.max(1)
    }
}

impl Add for Effort {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Effort {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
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
