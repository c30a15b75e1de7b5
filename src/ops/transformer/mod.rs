//! The operators of transformers; see `docs/llm.md`.

pub mod attention;
pub mod embedding;
pub mod heads;
pub mod kv_cache;
pub mod moe;
pub mod rotary;
