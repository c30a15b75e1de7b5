//! The one step loop, for partitions and for the bodies inside them. The plan drives it.

use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::Program;
use super::pacer::Pacer;
use super::segments::cache::{Built, Compiler};
use super::step::{Slot, Step};
use crate::bind::{Datum, RunBody};
use crate::ir::{Tensor, ValueId};
use crate::mlx::{Array, counters};
use crate::planner::{Detach, InPlace, worth_detaching};

/// The bodies of one step.
struct Bodies<'a> {
    programs: &'a [Program],
    pacer: &'a RefCell<Pacer>,
}

impl RunBody for Bodies<'_> {
    fn run_body(&self, index: usize, inputs: Vec<Datum>) -> Result<Vec<Datum>> {
        // A body without steps would otherwise never step aside.
        if self.programs[index].steps.is_empty() {
            self.pacer.borrow_mut().take_turns()?;
        }
        execute(&self.programs[index], inputs, self.pacer, &mut |_, _| Ok(()))
    }

    fn keep(&self, array: &Array) {
        self.pacer.borrow_mut().adopt(array.clone());
    }
}

/// For passes that only build.
pub(super) struct NoBodies;

impl RunBody for NoBodies {
    fn run_body(&self, _: usize, _: Vec<Datum>) -> Result<Vec<Datum>> {
        bail!("a body cannot run here")
    }
}

/// The slots at the start of a run.
pub(super) fn start(program: &Program, inputs: Vec<Datum>) -> Result<Vec<Slot>> {
    ensure!(
        inputs.len() == program.flow.inputs.len(),
        "the graph takes {} inputs, not {}",
        program.flow.inputs.len(),
        inputs.len()
    );
    let mut slots = vec![Slot::Empty; program.flow.value_count];
    program.flow.inputs.iter().zip(inputs).for_each(|(&value, datum)| slots[value] = Slot::Live(datum));
    for datum in program.plan.host_inputs.iter().filter_map(|&value| slots[value].datum()) {
        if datum.on_device().is_some_and(|array| array.is_on_host() && array.size() <= Tensor::SMALL) {
            datum.tensor()?;
        }
    }
    Ok(slots)
}

/// Builds the program's outputs, evaluating along the way as `pacer` decides. `on_update` hears of
/// each update in place, with its result, before that can be evaluated.
pub(super) fn execute(
    program: &Program,
    inputs: Vec<Datum>,
    pacer: &RefCell<Pacer>,
    on_update: &mut dyn FnMut(&InPlace, &Datum) -> Result<()>,
) -> Result<Vec<Datum>> {
    let mut slots = start(program, inputs)?;
    let mut root_bytes = vec![0; slots.len()];
    // Values that no evaluation has been given yet. In a loop body those include the inputs.
    let mut unscheduled = program.flow.inputs.clone();
    let mut compiler = Compiler::new(program);

    let mut next = 0;
    while let Some(step) = program.steps.get(next) {
        let plan = &program.plan.steps[next];
        let has_room = |bytes| pacer.borrow().has_room(bytes);
        let replayed = compiler.as_mut().map(|compiler| compiler.replay(next, &mut slots, has_room));
        let Built { steps: built, bytes, checks, sighting } = match replayed.transpose()?.flatten() {
            Some(replayed) => replayed,
            None => {
                let given = compiler.as_ref().and_then(|compiler| compiler.before(next, &slots));
                step.build(plan, &mut slots, &Bodies { programs: &step.bodies, pacer })?;
                let bytes = counters::take_built().total_bytes;
                let sighting = compiler.as_ref().zip(given);
                let sighting =
                    sighting.and_then(|(compiler, given)| compiler.accept(next, given, &slots, bytes));
                Built { steps: next..next + 1, bytes, checks: Vec::new(), sighting }
            }
        };
        let (steps, plans) = (&program.steps[built.clone()], &program.plan.steps[built.clone()]);
        next = built.end;

        let must_follow = plan.in_place.iter().any(|update| update.after_readers);
        let admitted =
            pacer.borrow_mut().admit(&step.label, bytes, must_follow, || arrays(&slots, &unscheduled))?;
        if admitted {
            unscheduled.clear();
        }
        for (index, check) in checks {
            pacer.borrow_mut().watch(check, &program.steps[index].label);
        }
        for &(value, dtype) in steps.iter().flat_map(|step| step.outputs.iter().flatten()) {
            root_bytes[value] = slots[value].device_bytes(dtype);
            unscheduled.push(value);
        }
        for update in &plan.in_place {
            on_update(update, slots[update.result].datum().context("the update has no result")?)?;
        }
        plans.iter().flat_map(|plan| &plan.release).for_each(|&value| slots[value].release());
        for detach in plans.iter().flat_map(|plan| &plan.detach) {
            if detach_views(detach, &mut slots, &mut root_bytes[detach.root])? {
                unscheduled.extend(&detach.views);
            }
        }
        let cut = program.plan.steps[next - 1].cut;
        if cut {
            pacer.borrow_mut().cut(arrays(&slots, &unscheduled))?;
            unscheduled.clear();
        }
        if let Some(compiler) = &mut compiler {
            compiler.record(sighting, admitted, cut || next == program.steps.len());
        }
    }
    program.outputs.iter().map(|(fetch, _)| fetch.datum(&slots)).collect()
}

pub(super) fn written(step: &Step) -> impl Iterator<Item = ValueId> {
    step.outputs.iter().flatten().map(|&(value, _)| value)
}

fn arrays<'a>(slots: &'a [Slot], values: &[ValueId]) -> Vec<&'a Array> {
    values.iter().filter_map(|&value| slots[value].array()).collect()
}

/// Replaces the views with copies if that frees enough, and says whether it did.
fn detach_views(detach: &Detach, slots: &mut [Slot], root_bytes: &mut u64) -> Result<bool> {
    let views =
        detach.views.iter().filter_map(|&view| Some((view, slots[view].array()?.clone()))).collect_vec();
    let view_bytes = views.iter().map(|(_, array)| array.nbytes() as u64).sum();
    if !worth_detaching(*root_bytes, view_bytes) {
        return Ok(false);
    }
    for (view, array) in views {
        slots[view] = Slot::Live(array.contiguous()?.into());
    }
    *root_bytes = view_bytes;
    Ok(true)
}
