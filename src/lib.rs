//! An ONNX Runtime plugin execution provider that runs models on MLX. See `docs/architecture.md`.

#![allow(non_snake_case)]

mod bind;
mod budget;
mod claim;
mod config;
mod ir;
mod load;
#[allow(unsafe_code)]
mod mlx;
mod ops;
#[allow(unsafe_code)]
mod ort;
mod partition;
pub mod planner;
mod provider;
mod report;
mod rewrite;
mod run;
#[allow(unsafe_code)]
mod sys;
mod trace;

use std::ffi::{CStr, c_char, c_int};
use std::panic::{UnwindSafe, catch_unwind};

use anyhow::{Context, Result};
use ort_sys::{OrtApiBase, OrtLogger, OrtStatusPtr};

use crate::mlx::counters;
use crate::report::stats::MemoryStats;
use crate::sys::ep::OrtEpFactory;

/// # Safety
///
/// Only ONNX Runtime calls this.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    api: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    report::log::start_logging();
    // SAFETY: these are the host's own arguments.
    unsafe { ort::create_factory::<provider::Mlx>(api, factories, capacity, count) }
}

/// # Safety
///
/// Only ONNX Runtime calls this.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ReleaseEpFactory(factory: *mut OrtEpFactory) -> OrtStatusPtr {
    // SAFETY: the host hands back, once, what `CreateEpFactories` made.
    unsafe { ort::release_factory(factory) }
}

fn c_status(body: impl FnOnce() -> Result<()> + UnwindSafe) -> c_int {
    let outcome = catch_unwind(body).unwrap_or_else(|panic| Err(ir::panic_error(panic)));
    outcome.inspect_err(|error| log::debug!("{error:#}")).is_err().into()
}

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn OrtMlxGetMemoryStats(stats: Option<&mut std::mem::MaybeUninit<MemoryStats>>) -> c_int {
    c_status(std::panic::AssertUnwindSafe(|| {
        stats.context("stats is null")?.write(MemoryStats::now()?);
        Ok(())
    }))
}

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn OrtMlxGetBorrowedBytes(bytes: Option<&mut u64>) -> c_int {
    c_status(std::panic::AssertUnwindSafe(|| {
        mlx::ensure_started()?;
        *bytes.context("bytes is null")? = mlx::memory::borrowed_bytes() as u64;
        Ok(())
    }))
}

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn OrtMlxResetPeakMemory() -> c_int {
    c_status(|| mlx::ensure_started().and_then(|()| mlx::memory::reset_peak()))
}

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn OrtMlxGetCounter(
    index: u64,
    name: Option<&mut *const c_char>,
    value: Option<&mut u64>,
) -> c_int {
    let (Some((label, counter)), Some(name), Some(value)) =
        (counters::COUNTERS.get(index as usize), name, value)
    else {
        return 1;
    };
    *name = label.as_ptr();
    *value = counter.get();
    0
}

/// # Safety
///
/// `name` and `value` are null or C strings, and `message` is null or has room for `capacity` bytes.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn OrtMlxCheckOption(
    name: *const c_char,
    value: *const c_char,
    message: *mut c_char,
    capacity: usize,
) -> c_int {
    let text = |string: *const c_char| {
        // SAFETY: as documented.
        if string.is_null() { "".into() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy() }
    };
    let Err(error) = config::Config::check(&text(name), &text(value)) else { return 0 };
    if !message.is_null() && capacity > 0 {
        let reason = format!("{error:#}");
        let length = reason.floor_char_boundary(capacity - 1);
        // SAFETY: the text and its NUL fit the caller's buffer.
        unsafe {
            message.copy_from_nonoverlapping(reason.as_ptr().cast(), length);
            message.add(length).write(0);
        }
    }
    1
}
