//! Choosing the device that MLX builds for.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};

use super::device::Device;
use crate::mlx::runtime::error::check;
use crate::mlx::runtime::{counters, state};
use crate::sys::mlx::*;

thread_local! {
    static CPU_STREAM: Cell<Option<mlx_stream>> = const { Cell::new(None) };
    static GPU_STREAM: Cell<Option<mlx_stream>> = const { Cell::new(None) };
}

pub fn current() -> Result<mlx_stream> {
    Ok(state::with(|state| state.device).context("MLX was called off its thread")?.1)
}

/// Makes `device` MLX's default, which keys its compiled graphs, and returns its stream.
fn select(device: Device) -> Result<mlx_stream> {
    let is_gpu = device == Device::Gpu;
    // SAFETY: the handle is freed once, after its last use.
    check(unsafe {
        let handle = mlx_device_new_type(if is_gpu { MLX_GPU } else { MLX_CPU }, 0);
        let status = mlx_set_default_device(handle);
        mlx_device_free(handle);
        status
    })?;
    // Fusing on the CPU would run a C++ compiler.
    call!(mlx_set_compile_mode(if is_gpu { MLX_COMPILE_MODE_ENABLED } else { MLX_COMPILE_MODE_NO_FUSE }))?;
    let known = if is_gpu { &GPU_STREAM } else { &CPU_STREAM };
    if let Some(stream) = known.get() {
        return Ok(stream);
    }
    // SAFETY: these take no arguments, and the handle is kept for the life of the process.
    let stream = unsafe { if is_gpu { mlx_default_gpu_stream_new() } else { mlx_default_cpu_stream_new() } };
    check(stream.ctx.is_null().into())?;
    known.set(Some(stream));
    Ok(stream)
}

/// Gives MLX the job's own device back, after another job or an inner call has chosen one.
pub fn select_again() -> Result<()> {
    if let Some((device, _)) = state::with(|state| state.device) {
        select(device)?;
    }
    Ok(())
}

/// Builds for `device` for the length of `work`.
pub fn on_device<R>(device: Device, work: impl FnOnce() -> Result<R>) -> Result<R> {
    // Selecting a device that was selected before cannot fail.
    scopeguard::defer!(drop(select_again()));
    let stream = select(device)?;
    state::replacing(|state| &mut state.device, Some((device, stream)), work).0
}

/// Builds as the plain CPU would, and uncounted, to make up for the weakness of a CPU kernel.
pub fn on_plain_cpu<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    ensure!(state::device() != Device::Gpu, "a CPU substitution was tried on the GPU");
    counters::uncounted(|| on_device(Device::Cpu, work))
}
