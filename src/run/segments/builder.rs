//! Builds a program's next steps: one alone, or a whole segment if it has been seen before.
//!
//! While steps are built alone, it gathers them into segments. The second time that one comes up with
//! the same key it is compiled, and from then on replayed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use anyhow::Result;

use super::cache::SegmentCache;
use super::segment::{Segment, SegmentKey, Signature};
use crate::bind::{Datum, Need};
use crate::ir::{Tensor, ValueId};
use crate::mlx::{Array, Check, Effort, Work};
use crate::planner::Plan;
use crate::run::pacer::step_cost;
use crate::run::slot::Slot;
use crate::run::step::{Fetch, Step, StepReport};

/// A compiled graph would keep a step's tables from the host alive, so a step with more stays outside.
const MOST_SUPPLIED_BYTES: usize = 4 << 10;

/// One step that was built alone, or a segment that was replayed.
pub struct BuiltSteps {
    pub steps: Range<usize>,
    /// What they will allocate.
    pub bytes: u64,
    pub effort: Effort,
    /// Each check comes with the step that raised it.
    pub checks: Vec<(usize, Check)>,
}

/// What a step was given, noted before it is built.
struct StepInputs {
    signatures: Vec<(ValueId, Signature)>,
    /// The host can see elements that the signatures leave out.
    are_visible_to_host: bool,
}

/// Covers the operands' shapes, and the elements of those on the host.
fn operand_hash(step: &Step, slots: &[Slot]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for (fetch, _) in step.operands.iter().flatten() {
        if let &Fetch::Value(value) = fetch {
            let on_host =
                slots[value].datum().and_then(Datum::on_host).filter(|one| one.size() <= Tensor::SMALL);
            (slots[value].shape(), on_host.map(Tensor::bytes)).hash(&mut hasher);
        }
    }
    hasher.finish()
}

/// Lasts for one pass through a program's steps.
pub struct Builder<'a> {
    /// `None` if the program is not to be compiled.
    cache: Option<&'a SegmentCache>,
    steps: &'a [Step],
    plan: &'a Plan,
    /// The step that was just built, if it could be part of a segment.
    latest: Option<SegmentKey>,
    /// The segment that is being gathered.
    open: Option<SegmentKey>,
    /// For each value, the step that last wrote it, or read it into a key with its elements.
    covered_by: Vec<Option<usize>>,
}

impl<'a> Builder<'a> {
    pub fn new(cache: Option<&'a SegmentCache>, steps: &'a [Step], plan: &'a Plan) -> Self {
        let value_count = if cache.is_some() { plan.roots.len() } else { 0 };
        Self { cache, steps, plan, latest: None, open: None, covered_by: vec![None; value_count] }
    }

    /// Replays a segment from step `start` on, if one is known and `has_room` for its bytes. Otherwise
    /// calls `build_alone` for that one step. Call [`Self::note_cuts`] before the next.
    pub fn build_from(
        &mut self,
        start: usize,
        slots: &mut [Slot],
        has_room: impl FnOnce(u64, Effort) -> Result<bool>,
        build_alone: impl FnOnce(&mut [Slot]) -> Result<StepReport>,
    ) -> Result<BuiltSteps> {
        if let Some(replayed) = self.replay(start, slots, has_room)? {
            return Ok(replayed);
        }
        let inputs = self.inputs_of(start, slots);
        let work = build_alone(slots)?.work;
        let bytes = work.allocations.total_bytes;
        if let Some(inputs) = inputs
            && self.is_repeatable(start, &inputs, &work, slots)
        {
            self.latest = Some(SegmentKey {
                steps: start..start + 1,
                inputs: inputs.signatures,
                bytes: step_cost(bytes),
                kernels: work.kernels,
                effort: work.effort,
            });
        }
        let checks = work.checks.into_iter().map(|check| (start, check)).collect();
        Ok(BuiltSteps { steps: start..start + 1, bytes, effort: work.effort, checks })
    }

    /// Hears whether an evaluation began before and after what was just built. No segment spans one.
    pub fn note_cuts(&mut self, cut_before: bool, cut_after: bool) {
        if cut_before || self.latest.is_none() {
            self.close();
        }
        if let Some(step) = self.latest.take() {
            self.extend(step);
        }
        if cut_after {
            self.close();
        }
    }

    fn replay(
        &self,
        start: usize,
        slots: &mut [Slot],
        has_room: impl FnOnce(u64, Effort) -> Result<bool>,
    ) -> Result<Option<BuiltSteps>> {
        let Some(cache) = self.cache else { return Ok(None) };
        if self.open.is_some() {
            return Ok(None);
        }
        let Some(segment) = self.find_or_compile(cache, start, slots) else { return Ok(None) };
        let steps = segment.key.steps.clone();
        let bytes = segment.key.bytes;
        let effort = segment.key.effort;
        if !has_room(bytes, effort)? {
            cache.add_compiled(segment);
            return Ok(None);
        }
        match segment.replay(slots) {
            Ok(checks) => {
                cache.add_compiled(segment);
                Ok(Some(BuiltSteps { steps, bytes, effort, checks }))
            }
            Err(error) => {
                self.give_up(cache, steps, &error);
                Ok(None)
            }
        }
    }

    fn find_or_compile(&self, cache: &SegmentCache, start: usize, slots: &[Slot]) -> Option<Segment> {
        if let Some(segment) = cache.take_compiled(start, slots) {
            return Some(segment);
        }
        let key = cache.take_seen_once(start, slots)?;
        let steps = key.steps.clone();
        cache.note_repeat(steps.clone());
        Segment::compile(self.steps, self.plan, key, slots)
            .inspect_err(|error| self.give_up(cache, steps, error))
            .ok()
    }

    fn give_up(&self, cache: &SegmentCache, steps: Range<usize>, error: &anyhow::Error) {
        log::debug!("the segment from {} on is not compiled: {error:#}", self.steps[steps.start].label);
        cache.ban(steps);
    }

    /// `None` means that the step belongs to no segment.
    fn inputs_of(&self, index: usize, slots: &[Slot]) -> Option<StepInputs> {
        let step = &self.steps[index];
        if self.cache?.is_banned(index) || step.has_bodies || !self.plan.steps[index].in_place.is_empty() {
            return None;
        }
        if self.cache?.is_ever_changing(index, operand_hash(step, slots)) {
            return None;
        }
        let mut inputs = StepInputs { signatures: Vec::new(), are_visible_to_host: false };
        for (fetch, need) in step.operands.iter().flatten() {
            for leaf in fetch.leaves() {
                let &Fetch::Value(value) = leaf else { continue };
                let signature = Signature::of(&slots[value], *need == Need::Shape)?;
                inputs.are_visible_to_host |= matches!(signature, Signature::Device(..))
                    && slots[value].array().is_some_and(Array::is_visible_to_host);
                inputs.signatures.push((value, signature));
            }
        }
        Some(inputs)
    }

    /// False if a replay would do the step's work less well, or not at all. A placeholder shows no
    /// elements, so no mistake here can make a compiled graph wrong.
    fn is_repeatable(&self, index: usize, inputs: &StepInputs, work: &Work, slots: &[Slot]) -> bool {
        let survives_replay = |value: ValueId| {
            if let Some(tensor) = slots[value].datum().and_then(|datum| datum.on_host()) {
                return tensor.size() <= Tensor::SMALL;
            }
            let Some(array) = slots[value].array() else { return slots[value].datum().is_none() };
            !array.is_visible_to_host() || array.is_on_host() && !inputs.are_visible_to_host
        };
        let read_its_inputs = work.effects.read_host_elements && inputs.are_visible_to_host;
        !work.effects.is_unrepeatable
            && !read_its_inputs
            && work.effects.supplied_bytes <= MOST_SUPPLIED_BYTES
            && self.steps[index].writes().all(survives_replay)
    }

    fn extend(&mut self, step: SegmentKey) {
        let index = step.steps.start;
        let open =
            self.open.get_or_insert_with(|| SegmentKey { steps: index..index, ..SegmentKey::default() });
        for (value, signature) in step.inputs {
            if self.covered_by[value].is_none_or(|by| by < open.steps.start) {
                let has_elements = !matches!(signature, Signature::Shape(_));
                self.covered_by[value] = has_elements.then_some(index);
                open.inputs.push((value, signature));
            }
        }
        for value in self.steps[index].writes() {
            self.covered_by[value] = Some(index);
        }
        open.steps.end = step.steps.end;
        open.bytes = open.bytes.saturating_add(step.bytes);
        open.kernels += step.kernels;
        open.effort = open.effort + step.effort;
    }

    fn close(&mut self) {
        if let Some(cache) = self.cache
            && let Some(key) = self.open.take()
        {
            cache.add_seen_once(key);
        }
    }
}
