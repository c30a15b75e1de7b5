//! Metal's own recording of GPU work, which Xcode opens.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

use crate::sys::mlx::*;

/// Records until it is dropped.
pub struct Capture(());

impl Capture {
    pub fn start(path: &Path) -> Result<Self> {
        // MLX passes it on as an `NSString`, which is null for anything but UTF-8.
        let path = CString::new(str::from_utf8(path.as_os_str().as_bytes())?)?;
        call!(mlx_metal_start_capture(path.as_ptr())).map(Self)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if let Err(error) = call!(mlx_metal_stop_capture()) {
            log::debug!("cannot stop the GPU capture: {error:#}");
        }
    }
}
