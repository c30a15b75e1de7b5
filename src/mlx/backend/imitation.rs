//! What tests can ask of `cpu_as_gpu`, through the environment. No other device reads these variables.

use std::env;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail, ensure};

use super::device::{Backend, Device};
use crate::mlx::runtime::{counters, state};

/// `metal`, the default, or `cuda`: the GPU that new sessions imitate.
const GPU_VARIABLE: &str = "ORT_MLX_TEST_IMITATE";

/// The evaluation that fails, by the value that it gives the `evaluations` counter.
const FAILURE_VARIABLE: &str = "ORT_MLX_TEST_FAILING_EVALUATION";

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

pub fn imitated_gpu() -> Result<Backend> {
    match env::var_os(GPU_VARIABLE) {
        None => Ok(Backend::Metal),
        Some(name) if name == "metal" => Ok(Backend::Metal),
        Some(name) if name == "cuda" => Ok(Backend::Cuda),
        Some(name) => bail!("{GPU_VARIABLE} is {name:?}, but must be metal or cuda"),
    }
}

pub(in crate::mlx) fn note_evaluation() {
    if matches!(state::device(), Device::CpuAs(_))
        && env::var(FAILURE_VARIABLE).is_ok_and(|number| number.parse() == Ok(counters::EVALUATIONS.get()))
    {
        HAS_FAILED.store(true, Ordering::Relaxed);
    }
}

/// Reports the failure as late as Metal can: when the host next synchronizes, and then only once.
pub(in crate::mlx) fn late_failure() -> Result<()> {
    ensure!(!HAS_FAILED.swap(false, Ordering::Relaxed), "the GPU failed, as {FAILURE_VARIABLE} asked");
    Ok(())
}
