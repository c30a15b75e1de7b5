//! Raw bindings: mlx-c with our shims, and ONNX Runtime's plugin structs.

#[cfg(test)]
mod abi_check;
pub mod ep;

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all)]
pub mod mlx {
    include!(concat!(env!("OUT_DIR"), "/mlx_c.rs"));
}
