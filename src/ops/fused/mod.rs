//! The operators that rewrites emit.

pub mod attention;
pub mod layers;
