//! MLX's one thread, and the runs that take turns on it.

pub mod capture;
pub mod counters;
pub mod error;
pub mod eval;
pub mod memory;
pub mod scheduler;
pub mod thread;
