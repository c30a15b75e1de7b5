//! Learns a run's sizes: from the run itself, or from a pass that builds and never evaluates.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr;

use anyhow::Result;

use super::executor::{NoBodies, start, written};
use super::step::{Slot, Step};
use super::{Program, io};
use crate::bind::Datum;
use crate::ir::shape;
use crate::mlx::{self, Loans, counters};
use crate::ort::Context;
use crate::planner::{Footprint, Sizes};

/// The bytes of each step's results, and what its kernels allocate.
type Notes = HashMap<*const Step, (Vec<Option<u64>>, counters::Built)>;

thread_local! {
    static NOTES: RefCell<Option<Notes>> = const { RefCell::new(None) };
}

/// Hears of a step that was just built.
pub(super) fn note(step: &Step, slots: &[Slot]) {
    NOTES.with_borrow_mut(|notes| {
        let Some(notes) = notes else { return };
        let bytes =
            |datum: &Datum| Some((shape::element_count(datum.shape()).ok()? * datum.dtype().size()) as u64);
        let results = written(step).map(|value| slots[value].datum().and_then(bytes)).collect();
        notes.insert(step, (results, counters::built()));
    });
}

/// The sizes of the program's steps that `work` builds. Those of the others are unknown.
pub fn observe(program: &Program, work: impl FnOnce() -> Result<()>) -> Result<Sizes> {
    let outer = NOTES.replace(Some(Notes::new()));
    let outcome = work();
    let mut notes = NOTES.replace(outer).unwrap_or_default();
    outcome?;
    let mut sizes = Sizes { values: vec![None; program.flow.value_count], scratch: Vec::new() };
    for step in &program.steps {
        let ((results, built), mut owned) = (notes.remove(&ptr::from_ref(step)).unwrap_or_default(), 0);
        for (value, bytes) in written(step).zip(results) {
            sizes.values[value] = bytes;
            owned += bytes.filter(|_| program.plan.roots[value] == value).unwrap_or(0);
        }
        // Temporaries mostly reuse each other's buffers, so the largest stands for them all.
        sizes.scratch.push(built.total_bytes.saturating_sub(owned).min(built.largest_bytes));
    }
    Ok(sizes)
}

/// The plan's memory for these inputs. Sizes past a read-back or a body stay unknown.
pub fn measure(program: &Program, context: &Context) -> Result<Footprint> {
    let loans = Loans::default();
    let build = || {
        let inputs = io::lend(program, context, &loans)?.into_iter().map(|(array, _)| array.into());
        let mut slots = start(program, inputs.collect())?;
        for (step, plan) in program.steps.iter().zip(&program.plan.steps) {
            counters::take_built();
            // A step that cannot be built leaves its slots empty, and so do those that depend on it.
            let _ = step.build(plan, &mut slots, &NoBodies);
        }
        Ok(())
    };
    let sizes = mlx::without_evaluating(|| observe(program, build))?;
    Ok(program.plan.footprint(&program.flow, &sizes))
}
