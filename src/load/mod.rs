//! From a partition's graph to something that runs.

mod compiled;
pub mod host_tables;
mod loader;
mod session_weights;

pub use compiled::CompiledPartition;
pub use loader::Loader;
