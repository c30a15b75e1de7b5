//! Learns a run's sizes from a pass that builds every step and evaluates none.

use anyhow::{Result, bail};

use super::executor::{start, written};
use super::{Program, io};
use crate::bind::{Datum, RunBody};
use crate::ir::shape;
use crate::mlx::{self, Loans, tally};
use crate::ort::Context;
use crate::planner::{Footprint, Sizes};

struct Unmeasured;

impl RunBody for Unmeasured {
    fn run_body(&self, _: usize, _: Vec<Datum>) -> Result<Vec<Datum>> {
        bail!("bodies are not measured")
    }
}

/// The plan's memory for these inputs. Sizes past a read-back or a body stay unknown.
pub fn measure(program: &Program, context: &Context) -> Result<Footprint> {
    let loans = Loans::default();
    mlx::without_evaluating(|| {
        let inputs = io::lend(program, context, &loans)?.into_iter().map(|(array, _)| array.into());
        let mut slots = start(program, inputs.collect())?;
        let mut sizes = Sizes { values: vec![None; slots.len()], scratch: Vec::new() };
        for (step, plan) in program.steps.iter().zip(&program.plan.steps) {
            tally::take_built();
            // A step that cannot be built leaves its slots empty, and so do those that depend on it.
            let _ = step.build(plan, &mut slots, &Unmeasured);
            let (built, mut owned) = (tally::take_built(), 0);
            for value in written(step) {
                let bytes = |datum: &Datum| {
                    Some((shape::element_count(datum.shape()).ok()? * datum.dtype().size()) as u64)
                };
                sizes.values[value] = slots[value].datum().and_then(bytes);
                owned += sizes.values[value].filter(|_| program.plan.roots[value] == value).unwrap_or(0);
            }
            // Temporaries mostly reuse each other's buffers, so the largest stands for them all.
            sizes.scratch.push(built.total_bytes.saturating_sub(owned).min(built.largest_bytes));
        }
        Ok(program.plan.footprint(&program.flow, &sizes))
    })
}
