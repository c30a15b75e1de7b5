//! Quantization, and products of quantized operands.

pub mod block_weights;
pub mod int8;
pub mod nbits;
pub mod qdq;
