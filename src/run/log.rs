//! What one run's steps really did, for the reports.

use std::ptr;

use super::program::Program;
use super::slot::Slot;
use super::step::{Fetch, NodeName, StepReport};
use crate::ir::{ValueId, shape};
use crate::planner::Sizes;

pub struct RunLog<'a> {
    program: &'a Program,
    /// The sizes of the steps that were built. Those of the others are unknown.
    pub sizes: Sizes,
    /// How many steps the host computed, leaving out those of bodies.
    pub host_steps: usize,
    /// The nodes whose results the host waited for, each once.
    pub read_backs: Vec<NodeName>,
}

impl<'a> RunLog<'a> {
    pub fn new(program: &'a Program) -> Self {
        let sizes =
            Sizes { values: vec![None; program.flow.value_count], scratch: vec![0; program.steps.len()] };
        Self { program, sizes, host_steps: 0, read_backs: Vec::new() }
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
        let mut owned_bytes = 0;
        for value in program.steps[index].writes() {
            let Some(datum) = slots[value].datum() else { continue };
            let Ok(count) = shape::element_count(datum.shape()) else { continue };
            let bytes = (count * datum.dtype().size()) as u64;
            self.sizes.values[value] = Some(bytes);
            if program.plan.roots[value] == value {
                owned_bytes += bytes;
            }
        }
        // Temporaries mostly reuse each other's buffers, so the largest stands for them all.
        let allocations = report.work.allocations;
        self.sizes.scratch[index] =
            allocations.total_bytes.saturating_sub(owned_bytes).min(allocations.largest_bytes);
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
            if !self.read_backs.contains(node) {
                self.read_backs.push(node.clone());
            }
        }
    }
}
