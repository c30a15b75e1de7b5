//! Computing on the CPU in the middle of a run on another device, without waiting for that.

use anyhow::Result;
use itertools::Itertools;

use super::work::Check;
use super::{counters, eval, state};
use crate::ir::Tensor;
use crate::mlx::backend::stream;
use crate::mlx::{Array, Device};

/// `build` must start from the host's own tensors, so that no array passes between the two devices.
pub fn computed_on_cpu(build: impl FnOnce() -> Result<Vec<Array>>) -> Result<Vec<Tensor>> {
    state::with(|state| state.work.effects.is_unrepeatable = true);
    let compute = || {
        let (results, work) = state::recording(|| build()?.iter().map(Array::contiguous).try_collect());
        let results: Vec<_> = results?;
        eval::eval(&results.iter().chain(work.checks.iter().map(|check| &check.failed)).collect_vec())?;
        work.checks.iter().try_for_each(Check::verdict)?;
        results.iter().map(Array::to_tensor).collect()
    };
    let on_cpu = || counters::uncounted(|| stream::on_device(Device::Cpu, compute));
    // Waiting for the CPU confirms nothing of the device's work.
    state::replacing(|state| &mut state.is_unconfirmed, false, on_cpu).0
}
