//! Our own Metal kernels, for work that MLX's operations would spread over many dispatches.
//!
//! Apple's compiler builds them on the user's machine. So they use plain Metal alone, and each is compared
//! with the composed lowering before its first use.

pub(in crate::mlx) mod coded;
mod kernel;
pub(in crate::mlx) mod moments;
pub(in crate::mlx) mod quantize;
pub(in crate::mlx) mod recurrent;
pub(in crate::mlx) mod trial;
