//! Classical machine learning: the `ai.onnx.ml` domain.

pub mod linear;
pub mod lookup;
pub mod preprocess;
pub mod svm;
