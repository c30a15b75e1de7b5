//! Linear attention, which keeps a matrix for each head in place of a cache, and the gates around it.

pub mod gates;
pub mod operator;
pub mod packed;
pub mod recurrence;
