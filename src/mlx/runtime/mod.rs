//! MLX's one thread, and the runs that take turns on it.

pub mod capture;
pub mod counters;
pub mod error;
pub mod eval;
pub mod events;
pub mod memory;
pub mod scheduler;
pub mod state;
pub mod thread;
pub mod work;
