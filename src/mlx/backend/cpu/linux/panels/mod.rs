//! Products and convolutions with weights in panels: the weights of 32 outputs, side by side.
//!
//! `rten-gemm` packs weights too, but into memory of its own, which MLX could not count or share between
//! sessions. It would also need every patch of a convolution copied. These kernels use its vectors.

pub mod blocks;
mod depthwise;
mod dot;
pub mod floats;
pub mod int8;
mod packing;
mod patches;
mod register_tile;
mod tiling;
mod winograd;
