//! Records the process's first run on Metal, if the environment asks for it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::mlx::{Backend, Capture, Device};
use crate::ort::{Context, Logger};

const VARIABLE: &str = "ONNXRUNTIME_EP_MLX_GPU_CAPTURE";

#[derive(Clone)]
pub struct CaptureRequest(PathBuf);

impl CaptureRequest {
    pub fn from_environment(device: Device, backend: Backend, logger: &Logger) -> Option<Self> {
        let path = std::env::var_os(VARIABLE).filter(|path| !path.is_empty())?;
        if !device.can_be_captured() {
            logger.warn(&format!(
                "{VARIABLE} records only Metal's GPU, and this session uses device {device} of the {backend} back end"
            ));
            return None;
        }
        Some(Self(path.into()))
    }

    /// Call it on MLX's thread. A capture that cannot start leaves the run unrecorded.
    pub fn start(&self, context: &Context) -> Option<Capture> {
        static TRIED: AtomicBool = AtomicBool::new(false);
        if TRIED.swap(true, Ordering::Relaxed) {
            return None;
        }
        let warn = |error: &anyhow::Error| {
            context.warn(&format!(
                "cannot record to {:?}: {error:#}; {VARIABLE} needs a new path that ends in .gputrace, and a \
                 process started with MTL_CAPTURE_ENABLED=1",
                self.0
            ));
        };
        Capture::start(&self.0).inspect_err(warn).ok()
    }
}
