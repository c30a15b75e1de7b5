//! What one run's steps really did, for the reports.

use std::ptr;

use super::program::Program;
use super::slot::Slot;
use super::step::{Fetch, NodeName, StepReport};
use crate::bind::Datum;
use crate::ir::{ValueId, shape};
use crate::mlx::Array;
use crate::planner::{Dataflow, Plan, Sizes};

pub struct RunLog<'a> {
    program: &'a Program,
    /// The sizes of the steps that were built. Those of the others are unknown.
    pub sizes: Sizes,
    /// The results of view operators that had to copy.
    copies: Vec<ValueId>,
    /// How many steps the host computed, leaving out those of bodies.
    pub host_steps: usize,
    /// The nodes whose results the host waited for, each once, and the node that needed each.
    pub read_backs: Vec<(NodeName, NodeName)>,
}

/// A container has bytes of its own only if a body made its elements.
fn size_of_result(datum: &Datum, is_made_of_operands: bool) -> Option<u64> {
    let bytes = match datum.dtype() {
        Some(dtype) => shape::element_count(datum.shape()).ok()? * dtype.size(),
        None if is_made_of_operands => 0,
        None => datum.arrays().map(Array::nbytes).sum(),
    };
    Some(bytes as u64)
}

impl<'a> RunLog<'a> {
    pub fn new(program: &'a Program) -> Self {
        let sizes =
            Sizes { values: vec![None; program.flow.value_count], scratch: vec![0; program.steps.len()] };
        Self { program, sizes, copies: Vec::new(), host_steps: 0, read_backs: Vec::new() }
    }

    /// The operands of a step that the host could not read without waiting for the device.
    pub(super) fn on_device_only(program: &Program, index: usize, slots: &[Slot]) -> Vec<ValueId> {
        let leaves = program.steps[index].operands.iter().flatten().flat_map(|(fetch, _)| fetch.leaves());
        let values = leaves.filter_map(|leaf| match leaf {
            Fetch::Value(value) => Some(*value),
            _ => None,
        });
        values.filter(|&value| slots[value].datum().is_some_and(|datum| !datum.is_at_hand())).collect()
    }

    /// Hears of a step of `program`, which may be a body. `was_on_device` is from before it was built.
    pub(super) fn note(
        &mut self,
        program: &Program,
        index: usize,
        slots: &[Slot],
        report: &StepReport,
        was_on_device: &[ValueId],
    ) {
        if report.work.read_backs > 0 {
            self.note_read_backs(program, index, slots, was_on_device);
        }
        if !ptr::eq(program, self.program) {
            return;
        }
        self.host_steps += usize::from(report.ran_on_host);
        let allocations = report.work.allocations;
        let mut owned_bytes = 0;
        for value in program.steps[index].writes() {
            let Some(datum) = slots[value].datum() else { continue };
            let Some(bytes) = size_of_result(datum, program.bodies[index].is_empty()) else { continue };
            self.sizes.values[value] = Some(bytes);
            let is_view = program.plan.roots[value] != value;
            let is_copy = is_view && allocations.total_bytes > 0;
            if is_copy {
                self.copies.push(value);
            }
            if is_copy || !is_view {
                owned_bytes += bytes;
            }
        }
        // Temporaries mostly reuse each other's buffers, so two of the largest stand for them all.
        let temporaries = allocations.total_bytes.saturating_sub(owned_bytes);
        self.sizes.scratch[index] =
            temporaries.min(2 * allocations.largest_bytes) + 2 * allocations.piece_bytes;
    }

    /// The program's flow and plan, with the views that turned out to be copies owning their bytes.
    pub fn replanned(&self) -> (Dataflow, Plan) {
        let mut flow = self.program.flow.clone();
        self.copies.iter().for_each(|&copy| flow.views.remove(copy));
        let plan = Plan::new(&flow);
        (flow, plan)
    }

    /// Counts the copies that make a run's results row-major, which are all live after its last step.
    pub(super) fn note_output_copies(&mut self, bytes: u64) {
        if let Some(scratch) = self.sizes.scratch.last_mut() {
            *scratch += bytes;
        }
    }

    fn note_read_backs(
        &mut self,
        program: &Program,
        index: usize,
        slots: &[Slot],
        was_on_device: &[ValueId],
    ) {
        let is_read =
            |value: &&ValueId| slots[**value].datum().is_some_and(|datum| datum.on_host().is_some());
        let makers =
            was_on_device.iter().filter(is_read).filter_map(|&value| program.step_that_writes(value));
        let mut steps: Vec<_> = makers.collect();
        if steps.is_empty() {
            // It waited for something of its own, such as a loop's condition.
            steps.push(index);
        }
        for step in steps {
            let node = &program.steps[step].node;
            if self.read_backs.iter().all(|(maker, _)| maker != node) {
                self.read_backs.push((node.clone(), program.steps[index].node.clone()));
            }
        }
    }
}
