//! Quantization, and products of quantized operands.

pub mod block_weights;
pub mod float_weights;
pub mod int8_conv;
pub mod int8_matmul;
mod int8_panels;
pub mod int8_weights;
pub mod nbits;
pub mod operand;
pub mod qdq;
pub mod qlinear;
