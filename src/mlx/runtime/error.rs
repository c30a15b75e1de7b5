//! Turns mlx-c's error callback, which by default exits the process, into `Result`s.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};

use anyhow::{Result, bail};

use crate::sys::mlx::mlx_set_error_handler;

thread_local! {
    static MESSAGE: RefCell<String> = const { RefCell::new(String::new()) };
}

unsafe extern "C" fn record(message: *const c_char, _: *mut c_void) {
    // SAFETY: mlx-c passes a C string that lives through the call.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    // mlx-c appends its own source path, which means nothing to users.
    MESSAGE.set(message.rsplit_once(" at ").map_or(&*message, |(cause, _)| cause).to_owned());
}

pub(in crate::mlx) fn install_handler() {
    // SAFETY: the owner thread calls this once, before any other MLX call.
    unsafe { mlx_set_error_handler(Some(record), std::ptr::null_mut(), None) }
}

pub(in crate::mlx) fn check(status: c_int) -> Result<()> {
    if status != 0 {
        bail!("{}", MESSAGE.take());
    }
    Ok(())
}
