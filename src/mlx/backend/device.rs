//! The device that the owner thread is building for.

use std::cell::Cell;
use std::fmt;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

use crate::mlx::runtime::error::check;
use crate::sys::mlx::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    Gpu,
    Cpu,
    /// Builds the graph that this GPU gets and refuses what it refuses, but evaluates on the CPU.
    CpuAs(Backend),
}

/// One of MLX's builds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    Metal,
    Cuda,
    Cpu,
}

thread_local! {
    static CURRENT: Cell<Option<(Device, mlx_stream)>> = const { Cell::new(None) };
    static STREAMS: [Cell<Option<mlx_stream>>; 2] = const { [Cell::new(None), Cell::new(None)] };
}

impl Device {
    pub(in crate::mlx) fn current() -> Self {
        CURRENT.get().expect("MLX was called off its thread").0
    }

    /// The back end whose rules the graph follows.
    pub(super) fn builds_for(self) -> Backend {
        match self {
            Self::Gpu => library_backend(),
            Self::Cpu => Backend::Cpu,
            Self::CpuAs(backend) => backend,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Gpu => "gpu",
            Self::Cpu => "cpu",
            Self::CpuAs(_) => "cpu_as_gpu",
        })
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Metal => "metal",
            Self::Cuda => "cuda",
            Self::Cpu => "cpu",
        })
    }
}

/// What the MLX library was built for, whether or not this machine has such a GPU.
pub(super) fn library_backend() -> Backend {
    static BACKEND: LazyLock<Backend> = LazyLock::new(|| {
        let is_built_for = |ask: unsafe extern "C" fn(*mut bool) -> i32| {
            let mut answer = false;
            call!(ask(&mut answer)).is_ok() && answer
        };
        if is_built_for(mlx_metal_is_available) {
            Backend::Metal
        } else if is_built_for(mlx_cuda_is_available) {
            Backend::Cuda
        } else {
            Backend::Cpu
        }
    });
    *BACKEND
}

pub(in crate::mlx) fn stream() -> Result<mlx_stream> {
    Ok(CURRENT.get().context("MLX was called off its thread")?.1)
}

/// Makes `device` MLX's default, which keys its compiled graphs, and returns its stream.
fn select(device: Device) -> Result<mlx_stream> {
    let gpu = device == Device::Gpu;
    // SAFETY: the handle is freed once, after its last use.
    check(unsafe {
        let handle = mlx_device_new_type(if gpu { MLX_GPU } else { MLX_CPU }, 0);
        let status = mlx_set_default_device(handle);
        mlx_device_free(handle);
        status
    })?;
    // Fusing on the CPU would run a C++ compiler.
    call!(mlx_set_compile_mode(if gpu { MLX_COMPILE_MODE_ENABLED } else { MLX_COMPILE_MODE_NO_FUSE }))?;
    STREAMS.with(|streams| {
        let slot = &streams[usize::from(gpu)];
        // SAFETY: these take no arguments, and the handle is kept for the life of the process.
        let new = || unsafe { if gpu { mlx_default_gpu_stream_new() } else { mlx_default_cpu_stream_new() } };
        let stream = slot.get().unwrap_or_else(new);
        check(stream.ctx.is_null().into())?;
        slot.set(Some(stream));
        Ok(stream)
    })
}

pub(in crate::mlx) fn with<R>(device: Device, work: impl FnOnce() -> Result<R>) -> Result<R> {
    struct Restore(Option<(Device, mlx_stream)>);
    impl Drop for Restore {
        fn drop(&mut self) {
            if let Some((outer, _)) = self.0 {
                let _ = select(outer);
            }
            CURRENT.set(self.0);
        }
    }
    let _restore = Restore(CURRENT.replace(Some((device, select(device)?))));
    work()
}

/// Builds beneath the counted graph, as the plain CPU would: for making up a CPU kernel's weakness.
pub(in crate::mlx) fn beneath<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    ensure!(Device::current() != Device::Gpu, "a CPU substitution was tried on the GPU");
    crate::mlx::runtime::counters::uncounted(|| with(Device::Cpu, work))
}
