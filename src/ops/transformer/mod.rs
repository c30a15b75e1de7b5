//! The operators of transformers; see `docs/llm.md`.

pub mod attention;
pub mod cache_format;
pub mod embedding;
pub mod heads;
pub mod kv_cache;
pub mod linear_attention;
pub mod moe;
pub mod rotary;
