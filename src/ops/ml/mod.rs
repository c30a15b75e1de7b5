//! Classical machine learning: the `ai.onnx.ml` domain.

mod forest;
pub mod linear;
pub mod lookup;
pub mod preprocess;
pub mod svm;
pub mod trees;
