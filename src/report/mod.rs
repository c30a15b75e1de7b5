//! What ran where, and why.

pub mod explain;
pub mod gpu_capture;
pub mod log;
pub mod observer;
pub mod stats;
