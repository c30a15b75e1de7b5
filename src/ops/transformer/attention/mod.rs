//! The attention operators, and the one computation that they share.

pub mod core;
pub mod group_query;
pub mod multi_head;
pub mod onnx;
pub mod packed;
pub mod paged;
pub mod sliding_cache;
