//! The devices that a session can choose, and the back ends that MLX is built for.

use std::fmt;
use std::sync::LazyLock;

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

impl Device {
    /// The one that computes for the host what a GPU cannot.
    pub fn host() -> Self {
        Self::Cpu
    }

    /// The back end whose rules the graph follows.
    pub(super) fn builds_for(self) -> Backend {
        match self {
            Self::Gpu => library_backend(),
            Self::Cpu => Backend::Cpu,
            Self::CpuAs(backend) => backend,
        }
    }

    /// Whether one large kernel costs less than several small ones. On the CPU the two cost the same.
    pub fn pays_for_each_dispatch(self) -> bool {
        self != Self::Cpu
    }

    /// Whether Metal can record its work for Xcode.
    pub fn can_be_captured(self) -> bool {
        self == Self::Gpu && library_backend() == Backend::Metal
    }

    /// Whether this stands in for a GPU on an allocator that keeps far fewer freed buffers than a GPU's.
    pub fn needs_a_gpus_buffer_cache(self) -> bool {
        matches!(self, Self::CpuAs(_)) && library_backend() == Backend::Cpu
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
pub fn library_backend() -> Backend {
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
