//! MLX's one thread, and the runs that take turns on it.

mod address_space;
pub mod capture;
pub mod counters;
pub mod error;
pub mod eval;
pub mod events;
pub mod ledger;
pub mod memory;
pub mod on_cpu;
pub mod pieces;
pub mod scheduler;
pub mod state;
pub mod thread;
pub mod work;
