//! Moving bytes between the caller's memory and MLX's.

pub mod borrow;
pub mod kv_cache;
pub mod recurrent_state;
pub mod shared;
pub mod transfer;
