//! The device that the owner thread is building for.

use std::cell::Cell;
use std::fmt;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::error::check;
use super::{Array, eval, on_owner};
use crate::ir::DType;
use crate::sys::mlx::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    Gpu,
    Cpu,
    /// Builds the graph that Metal gets and refuses what Metal refuses, but evaluates on the CPU.
    CpuAsGpu,
}

/// The best that this MLX library can do on this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    pub fn supports(self, dtype: DType) -> bool {
        self == Self::Cpu || dtype != DType::F64
    }

    pub(super) fn current() -> Self {
        CURRENT.get().expect("MLX was called off its thread").0
    }

    /// Whether MLX's CPU kernels do the work.
    pub(super) fn evaluates_on_cpu(self) -> bool {
        self != Self::Gpu
    }

    pub(super) fn is_cuda(self) -> bool {
        self == Self::Gpu && backend().is_ok_and(|backend| backend == Backend::Cuda)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Gpu => "gpu",
            Self::Cpu => "cpu",
            Self::CpuAsGpu => "cpu_as_gpu",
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

/// The first call starts MLX. Later ones never wait for its thread.
pub fn backend() -> Result<Backend> {
    static KNOWN: OnceLock<Backend> = OnceLock::new();
    if let Some(&backend) = KNOWN.get() {
        super::ensure_usable()?;
        return Ok(backend);
    }
    let found = on_owner(Device::Cpu, || {
        let (mut gpus, mut metal) = (0, false);
        call!(mlx_device_count(&mut gpus, MLX_GPU))?;
        call!(mlx_metal_is_available(&mut metal))?;
        Ok(match (gpus, metal) {
            (0, _) => Backend::Cpu,
            (_, true) => Backend::Metal,
            (_, false) => Backend::Cuda,
        })
    })?;
    Ok(*KNOWN.get_or_init(|| found))
}

pub(super) fn stream() -> Result<mlx_stream> {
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

pub(super) fn with<R>(device: Device, work: impl FnOnce() -> Result<R>) -> Result<R> {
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
pub(super) fn beneath<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    ensure!(Device::current().evaluates_on_cpu(), "a CPU substitution was tried on the GPU");
    super::tally::uncounted(|| with(Device::Cpu, work))
}

/// Makes MLX create its globals.
pub(super) fn warm_up() -> Result<()> {
    let gpu = (backend()? != Backend::Cpu).then_some(Device::Gpu);
    for device in gpu.into_iter().chain([Device::Cpu]) {
        with(device, || eval(&[&Array::scalar(DType::F32, 1)?.neg()?]))?;
    }
    Ok(())
}
