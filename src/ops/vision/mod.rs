//! Resizing, sampling and detection.

pub mod grid;
pub mod nms;
pub mod resize;
pub mod roi;
