//! Mixtures of experts, on MLX's gathered products: each token meets only the experts that it picks.

pub mod layer;
pub mod mixture;
