//! The compile cache: finds segments while steps are built one by one, and traces those seen twice.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::ops::Range;

use anyhow::Result;

use super::segment::{Segment, Sighting, Signature};
use crate::bind::Need;
use crate::ir::{Tensor, ValueId};
use crate::mlx::{self, Array, Check, counters};
use crate::run::Program;
use crate::run::executor::written;
use crate::run::pacer::step_cost;
use crate::run::step::{Fetch, Slot};

/// How many sightings, and how many traces, are kept for each step that starts a segment.
const KEPT: usize = 8;

/// A trace would keep a step's tables from the host alive, so a step with more stays outside.
const MOST_SUPPLIED_BYTES: usize = 4 << 10;

/// What is known of the segments that start at one step, the most recent first.
#[derive(Default)]
pub(in crate::run) struct Known {
    seen_once: VecDeque<Sighting>,
    traced: VecDeque<Segment>,
    /// The step was part of a segment that failed, and joins no other.
    untraceable: bool,
}

/// One step that was built alone, or a segment that was replayed.
pub(in crate::run) struct Built {
    pub steps: Range<usize>,
    pub bytes: u64,
    pub checks: Vec<(usize, Check)>,
    /// For a step that could be part of a segment.
    pub sighting: Option<Sighting>,
}

/// What a step was given, noted before it is built.
pub(in crate::run) struct Given {
    inputs: Vec<(ValueId, Signature)>,
    /// The host can see elements that the signatures leave out.
    exposed: bool,
    kernels_before: u64,
}

/// One run's use of a program's cache.
pub(in crate::run) struct Compiler<'a> {
    program: &'a Program,
    known: &'a [RefCell<Known>],
    open: Option<Sighting>,
    /// For each value, the step that last wrote it, or read it into a sighting with its elements.
    covered_by: Vec<Option<usize>>,
}

impl<'a> Compiler<'a> {
    /// `None` if the program is not to be compiled.
    pub fn new(program: &'a Program) -> Option<Self> {
        let known = program.compiled.as_deref()?;
        Some(Self { program, known, open: None, covered_by: vec![None; program.flow.value_count] })
    }

    /// Builds a whole segment from step `start` on, if one is known for these slots and `has_room`
    /// for its bytes.
    pub fn replay(
        &mut self,
        start: usize,
        slots: &mut [Slot],
        has_room: impl Fn(u64) -> Result<bool>,
    ) -> Result<Option<Built>> {
        if self.open.is_some() {
            return Ok(None);
        }
        let mut known = self.known[start].borrow_mut();
        let segment = if let Some(at) = known.traced.iter().position(|one| one.sighting.fits(slots)) {
            known.traced.remove(at).expect("it was just found")
        } else if let Some(at) = known.seen_once.iter().position(|sighting| sighting.fits(slots)) {
            let sighting = known.seen_once.remove(at).expect("it was just found");
            let steps = sighting.steps.clone();
            match Segment::trace(self.program, sighting, slots) {
                Ok(segment) => segment,
                Err(error) => return Ok(self.give_up(known, steps, &error)),
            }
        } else {
            return Ok(None);
        };
        let (steps, bytes) = (segment.sighting.steps.clone(), segment.sighting.bytes);
        let replayed = match has_room(bytes)?.then(|| segment.replay(slots)).transpose() {
            Ok(checks) => checks.map(|checks| Built { steps, bytes, checks, sighting: None }),
            Err(error) => return Ok(self.give_up(known, steps, &error)),
        };
        known.traced.truncate(KEPT - 1);
        known.traced.push_front(segment);
        Ok(replayed)
    }

    fn give_up(&self, held: RefMut<Known>, steps: Range<usize>, error: &anyhow::Error) -> Option<Built> {
        drop(held);
        log::debug!(
            "the segment from {} on is not compiled: {error:#}",
            self.program.steps[steps.start].label
        );
        for known in &self.known[steps] {
            *known.borrow_mut() = Known { untraceable: true, ..Known::default() };
        }
        None
    }

    /// Call it before building a step alone. `None` means that the step belongs to no segment.
    pub fn before(&self, index: usize, slots: &[Slot]) -> Option<Given> {
        let (step, plan) = (&self.program.steps[index], &self.program.plan.steps[index]);
        if self.known[index].borrow().untraceable || !step.bodies.is_empty() || !plan.in_place.is_empty() {
            return None;
        }
        let (mut inputs, mut exposed) = (Vec::new(), false);
        for (fetch, need) in step.operands.iter().flatten() {
            for leaf in fetch.leaves() {
                let &Fetch::Value(value) = leaf else { continue };
                let signature = Signature::of(&slots[value], *need == Need::Shape)?;
                exposed |= matches!(signature, Signature::Device(..))
                    && slots[value].array().is_some_and(Array::is_visible_to_host);
                inputs.push((value, signature));
            }
        }
        mlx::take_effects();
        Some(Given { inputs, exposed, kernels_before: counters::KERNELS.get() })
    }

    /// Call it once the step is built. `None` if a replay would do the step's work less well, or
    /// not at all. A placeholder shows no elements, so no mistake here can make a trace wrong.
    pub fn accept(&self, index: usize, given: Given, slots: &[Slot], bytes: u64) -> Option<Sighting> {
        let effects = mlx::take_effects();
        let survives = |value: ValueId| match slots[value].datum().and_then(|datum| datum.on_host()) {
            Some(tensor) => tensor.size() <= Tensor::SMALL,
            None => slots[value]
                .array()
                .is_none_or(|array| !array.is_visible_to_host() || array.is_on_host() && !given.exposed),
        };
        let repeatable = !(effects.unrepeatable || effects.peeked && given.exposed)
            && effects.supplied_bytes <= MOST_SUPPLIED_BYTES
            && written(&self.program.steps[index]).all(survives);
        repeatable.then(|| Sighting {
            steps: index..index + 1,
            inputs: given.inputs,
            bytes: step_cost(bytes),
            kernels: counters::KERNELS.get() - given.kernels_before,
        })
    }

    /// Adds a step to the open segment. A step without a sighting ends that, as does an evaluation.
    pub fn record(&mut self, step: Option<Sighting>, cut_before: bool, cut_after: bool) {
        if cut_before || step.is_none() {
            self.close();
        }
        if let Some(step) = step {
            self.extend(step);
        }
        if cut_after {
            self.close();
        }
    }

    fn extend(&mut self, step: Sighting) {
        let index = step.steps.start;
        let open = self.open.get_or_insert_with(|| Sighting { steps: index..index, ..Sighting::default() });
        for (value, signature) in step.inputs {
            if self.covered_by[value].is_none_or(|by| by < open.steps.start) {
                self.covered_by[value] = (!matches!(signature, Signature::Shape(_))).then_some(index);
                open.inputs.push((value, signature));
            }
        }
        written(&self.program.steps[index]).for_each(|value| self.covered_by[value] = Some(index));
        open.steps.end = step.steps.end;
        open.bytes = open.bytes.saturating_add(step.bytes);
        open.kernels += step.kernels;
    }

    fn close(&mut self) {
        if let Some(sighting) = self.open.take() {
            let seen_once = &mut self.known[sighting.steps.start].borrow_mut().seen_once;
            seen_once.truncate(KEPT - 1);
            seen_once.push_front(sighting);
        }
    }
}
