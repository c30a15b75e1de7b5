//! The few calls to NVIDIA's driver that MLX does not make for us. MLX's CUDA build has loaded it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

use anyhow::{Context, Result, bail, ensure};

/// The driver's number for CUDA 13.0, which MLX is built with.
const OLDEST_DRIVER: c_int = 13_000;

struct Driver {
    init: unsafe extern "C" fn(c_uint) -> c_int,
    version: unsafe extern "C" fn(*mut c_int) -> c_int,
    error_string: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
    copy_to_host: unsafe extern "C" fn(*mut c_void, u64, usize) -> c_int,
}

/// # Safety
///
/// `F` is the type of the driver's function `name`.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: both names are C strings, and the library is never closed.
    unsafe {
        let library = ptr::NonNull::new(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY))?;
        let address = ptr::NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))?;
        Some(mem::transmute_copy(&address))
    }
}

fn driver() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
    // SAFETY: the fields have the types that cuda.h gives these functions.
    let load = || unsafe {
        Some(Driver {
            init: function(c"cuInit")?,
            version: function(c"cuDriverGetVersion")?,
            error_string: function(c"cuGetErrorString")?,
            copy_to_host: function(c"cuMemcpyDtoH_v2")?,
        })
    };
    DRIVER.get_or_init(load).as_ref().context("NVIDIA's driver is not installed")
}

impl Driver {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = c"an unknown error".as_ptr();
        // SAFETY: the driver gives a static C string, or null for a status that it does not know.
        unsafe { (self.error_string)(status, &mut text) };
        ensure!(!text.is_null(), "NVIDIA's driver reports error {status}");
        // SAFETY: as above.
        bail!("NVIDIA's driver reports: {}", unsafe { CStr::from_ptr(text) }.to_string_lossy());
    }
}

/// Fails with the driver's reason for showing MLX no GPU, which MLX itself drops.
pub(super) fn check_driver() -> Result<()> {
    let driver = driver()?;
    // SAFETY: the flags must be zero.
    driver.check(unsafe { (driver.init)(0) })?;
    let mut version = 0;
    // SAFETY: the pointer is valid.
    driver.check(unsafe { (driver.version)(&mut version) })?;
    ensure!(version >= OLDEST_DRIVER, "NVIDIA's driver is for CUDA {}, and MLX needs 13", version / 1000);
    Ok(())
}

/// # Safety
///
/// `source` is the device's address of `length` bytes that no kernel is writing, and `target` has room
/// for them.
pub(in crate::mlx) unsafe fn copy_to_host(source: u64, target: *mut u8, length: usize) -> Result<()> {
    let driver = driver()?;
    // SAFETY: as documented. MLX has made its context current on this thread.
    driver.check(unsafe { (driver.copy_to_host)(target.cast(), source, length) })
}
