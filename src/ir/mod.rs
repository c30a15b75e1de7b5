//! An owned ONNX graph, and tensors on the host.

mod constant;
mod dtype;
mod graph;
mod host_ops;
pub mod minifloat;
pub mod shape;
mod size;
mod tensor;

pub use constant::{ByteSource, Constant};
pub use dtype::{DType, Number};
pub use graph::{Attribute, Body, Graph, Node, Value, ValueId};
pub use shape::Shape;
pub use size::{Size, SizeOperator};
pub use tensor::Tensor;

/// A caught panic as an error.
pub fn panic_error(panic: Box<dyn std::any::Any + Send>) -> anyhow::Error {
    let message =
        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    anyhow::anyhow!("internal error: {}", message.unwrap_or("a panic"))
}
