//! Arithmetic, comparisons, reductions and matrix products.

pub mod arithmetic;
pub mod cast;
pub mod determinant;
pub mod einsum;
pub mod logic;
pub mod matmul;
pub mod reduce;
pub mod topk;
pub mod transcendental;
