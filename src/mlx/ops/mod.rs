//! The operations on arrays, each with the guards and detours that it needs.

pub mod activation;
pub mod attention;
pub mod conv;
pub mod conv_transpose;
pub mod elementwise;
pub mod fft;
pub mod gather;
pub mod indices;
pub mod int8;
pub mod interpolate;
pub mod low_precision;
pub mod matmul;
pub mod norm;
pub mod parameters;
pub mod quantized;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod rounding;
pub mod scatter;
pub mod shape;
pub mod sort;
