//! The operators that rewrites emit.

pub mod attention;
pub mod layers;
pub mod rotary;
pub mod sizes;
