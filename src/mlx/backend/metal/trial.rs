//! Chooses between a kernel of ours and its composed lowering, by comparing the two once in a process.

use std::sync::OnceLock;

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::ir::{DType, Tensor};
use crate::mlx::Array;
use crate::mlx::backend::device::{Backend, Device};
use crate::mlx::runtime::{counters, eval, state};

/// The results of one way to compute something.
type Results = Result<Vec<Array>>;

pub struct Trial {
    name: &'static str,
    /// How many times our kernels are launched, which an imitation of Metal counts too.
    dispatches: u64,
    has_passed: OnceLock<bool>,
}

impl Trial {
    pub const fn new(name: &'static str, dispatches: u64) -> Self {
        Self { name, dispatches, has_passed: OnceLock::new() }
    }

    pub fn is_for_this_device() -> bool {
        state::device().builds_for() == Backend::Metal
    }

    /// Computes `job` with our kernel on Metal, and otherwise with `composed`. `sample` is a small job.
    pub fn choose<Job>(
        &self,
        job: &Job,
        sample: impl FnOnce() -> Result<Job>,
        kernel: impl Fn(&Job) -> Results,
        composed: impl Fn(&Job) -> Results,
    ) -> Results {
        if !Self::is_for_this_device() {
            return composed(job);
        }
        if state::device() != Device::Gpu {
            counters::launches(self.dispatches);
            return counters::uncounted(|| composed(job));
        }
        if self.has_passed.get().is_none() && !state::with(|state| state.forbids_evaluation) {
            let compare = || {
                let sample = sample()?;
                self.compare(kernel(&sample), composed(&sample)?)
            };
            // The trial is no part of the step that first needs it.
            state::recording(|| counters::uncounted(compare)).0?;
        }
        if self.has_passed.get() == Some(&true) { kernel(job) } else { composed(job) }
    }

    /// Fails only if the GPU does, since that may have spoiled the run's own work too.
    fn compare(&self, ours: Results, composed: Vec<Array>) -> Result<()> {
        let composed = evaluated(&composed)?;
        // MLX compiles a kernel when it is submitted, and reports a failure of the GPU later.
        let submitted = ours.and_then(|ours| eval::eval_async(&ours.iter().collect_vec()).map(|_| ours));
        let ours = match submitted {
            Ok(ours) => evaluated(&ours).inspect_err(|error| self.reject(error))?,
            Err(error) => {
                self.reject(&error);
                return Ok(());
            }
        };
        match agreement(&ours, &composed) {
            Ok(()) => drop(self.has_passed.set(true)),
            Err(error) => self.reject(&error),
        }
        Ok(())
    }

    fn reject(&self, cause: &anyhow::Error) {
        if self.has_passed.set(false).is_ok() {
            let warning =
                format!("the Metal kernel for {} is not used, which is slower: {cause:#}", self.name);
            state::with(|state| state.warnings.push(warning));
        }
    }
}

fn evaluated(arrays: &[Array]) -> Result<Vec<Tensor>> {
    let dense: Vec<_> = arrays.iter().map(Array::contiguous).try_collect()?;
    eval::eval(&dense.iter().collect_vec())?;
    dense.iter().map(Array::to_tensor).collect()
}

fn agreement(ours: &[Tensor], composed: &[Tensor]) -> Result<()> {
    ensure!(ours.len() == composed.len(), "it gives {} results, not {}", ours.len(), composed.len());
    for (got, wanted) in ours.iter().zip(composed) {
        ensure!(
            got.shape() == wanted.shape(),
            "it gives the shape {:?}, not {:?}",
            got.shape(),
            wanted.shape()
        );
        for (got, wanted) in got.floats().into_iter().zip(wanted.floats()) {
            ensure!((got - wanted).abs() <= 1e-4, "it gives {got} in place of {wanted}");
        }
    }
    Ok(())
}

/// Float32 numbers within `scale` of zero, which differ with the `seed`.
pub fn sample_array(dims: &[i64], scale: f64, seed: i64) -> Result<Array> {
    let values = (0..dims.iter().product()).map(|at: i64| scale * ((at * at + seed) as f64).sin());
    Array::from_tensor(&Tensor::new(DType::F32, dims, values)?)
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::mlx::on_owner;

    /// Whether the kernel passed, and the warnings.
    fn verdict(kernel: impl Fn(&Array) -> Results + Send) -> (bool, Vec<String>) {
        let check = move || {
            let trial = Trial::new("tests", 1);
            let x = sample_array(&[5], 1.0, 0)?;
            for _ in 0..2 {
                trial.compare(kernel(&x), vec![x.neg()?])?;
            }
            Ok((trial.has_passed.get() == Some(&true), state::take_warnings()))
        };
        on_owner(Device::Cpu, check).unwrap()
    }

    #[test]
    fn a_kernel_that_fails_or_differs_costs_one_warning() {
        assert_eq!(verdict(|x| Ok(vec![x.mul(-1)?])), (true, vec![]));
        let wrong = verdict(|x| Ok(vec![x.clone()]));
        let not_a_number = verdict(|x| Ok(vec![x.mul(f32::NAN)?]));
        let broken = verdict(|_| Err(anyhow!("no such function")));
        for ((has_passed, warnings), cause) in
            [(wrong, "in place of"), (not_a_number, "NaN"), (broken, "no such")]
        {
            assert!(!has_passed);
            assert!(matches!(&warnings[..], [warning] if warning.contains(cause)), "{warnings:?}");
        }
    }
}
