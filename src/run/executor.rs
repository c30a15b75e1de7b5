//! The one step loop, for partitions and for the bodies inside them. The plan drives it.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::io::outputs::copied_bytes;
use super::log::RunLog;
use super::pacer::Pacer;
use super::program::Program;
use super::segments::builder::{Builder, BuiltSteps};
use super::slot::Slot;
use super::step::StepReport;
use crate::bind::{Datum, RunBody};
use crate::ir::{Tensor, ValueId};
use crate::mlx::{self, Array, scheduler};
use crate::planner::{Detach, InPlace, worth_detaching};

/// What a partition's steps share with those of its bodies.
pub struct Run<'a, 'p> {
    pacer: RefCell<Pacer>,
    log: Option<RefCell<&'a mut RunLog<'p>>>,
}

impl<'a, 'p> Run<'a, 'p> {
    pub fn new(log: Option<&'a mut RunLog<'p>>) -> Self {
        Self { pacer: RefCell::new(Pacer::new()), log: log.map(RefCell::new) }
    }

    /// Makes room for the copies that will make the run's results row-major.
    pub fn admit_outputs(&self, outputs: &[Datum]) -> Result<()> {
        let arrays = || outputs.iter().filter_map(Datum::on_device).collect_vec();
        let bytes = copied_bytes(outputs.iter());
        self.log.iter().for_each(|log| log.borrow_mut().note_output_copies(bytes));
        self.pacer.borrow_mut().make_room(bytes, false, arrays).map(drop)
    }

    /// Evaluates `results` and everything outstanding.
    pub fn finish(self, results: Vec<&Array>) -> Result<()> {
        self.pacer.into_inner().finish(results)
    }

    fn build_step(&self, program: &Program, index: usize, slots: &mut [Slot]) -> Result<StepReport> {
        let step = &program.steps[index];
        let plan = &program.plan.steps[index];
        let bodies = Bodies { programs: &program.bodies[index], run: self };
        let Some(log) = &self.log else { return step.build(plan, slots, &bodies) };
        let was_on_device = RunLog::on_device_only(program, index, slots);
        let report = step.build(plan, slots, &bodies)?;
        log.borrow_mut().note(program, index, slots, &report, &was_on_device);
        Ok(report)
    }
}

/// The bodies of one step.
struct Bodies<'b, 'a, 'p> {
    programs: &'b [Program],
    run: &'b Run<'a, 'p>,
}

impl RunBody for Bodies<'_, '_, '_> {
    fn run_body(&self, index: usize, inputs: Vec<Datum>) -> Result<Vec<Datum>> {
        // A body without steps would otherwise never step aside.
        if self.programs[index].steps.is_empty() {
            self.run.pacer.borrow_mut().take_turns()?;
        }
        // Iterations on small values then never need the device.
        if self.programs[index].is_all_for_the_host {
            for datum in &inputs {
                read_if_small(datum)?;
            }
        }
        execute(&self.programs[index], inputs, self.run, &mut |_, _| Ok(()))
    }

    fn keep(&self, array: &Array) {
        self.run.pacer.borrow_mut().adopt(array.clone());
    }
}

/// Puts a small value on the host, if that takes no wait.
fn read_if_small(datum: &Datum) -> Result<()> {
    if datum.on_device().is_some_and(|array| array.is_on_host() && array.size() <= Tensor::SMALL) {
        datum.tensor()?;
    }
    Ok(())
}

/// The slots at the start of a run.
pub fn initial_slots(program: &Program, inputs: Vec<Datum>) -> Result<Vec<Slot>> {
    let expected = program.flow.inputs.len();
    ensure!(inputs.len() == expected, "the graph takes {expected} inputs, not {}", inputs.len());
    let mut slots = vec![Slot::Empty; program.flow.value_count];
    for (&value, datum) in program.flow.inputs.iter().zip(inputs) {
        slots[value] = Slot::Live(datum);
    }
    for datum in program.plan.host_inputs.iter().filter_map(|&value| slots[value].datum()) {
        read_if_small(datum)?;
    }
    Ok(slots)
}

/// Builds the program's outputs, evaluating along the way as the pacer decides. `on_update` hears of
/// each update in place, with its result, before that can be evaluated.
pub fn execute(
    program: &Program,
    inputs: Vec<Datum>,
    run: &Run,
    on_update: &mut dyn FnMut(&InPlace, &Datum) -> Result<()>,
) -> Result<Vec<Datum>> {
    let mut values = Values::new(program, inputs)?;
    let mut builder = Builder::new(program.segments.as_ref(), &program.steps, &program.plan);
    let mut next = 0;
    while next < program.steps.len() {
        let built = builder.build_from(
            next,
            &mut values.slots,
            |bytes, effort| {
                Ok(scheduler::quota().is_none_or(|quota| effort <= quota)
                    && run.pacer.borrow().has_room(bytes)?)
            },
            |slots| run.build_step(program, next, slots),
        )?;
        let steps = built.steps.clone();
        next = steps.end;

        let cut_before = values.admit(built, &mut run.pacer.borrow_mut())?;
        for index in steps.clone() {
            values.note_results(index, on_update)?;
        }
        for index in steps {
            values.release_after(index, &mut run.pacer.borrow_mut())?;
        }
        let cut_after = program.plan.steps[next - 1].cut;
        if cut_after {
            run.pacer.borrow_mut().cut(values.unscheduled_arrays())?;
            values.unscheduled.clear();
        }
        builder.note_cuts(cut_before, cut_after || next == program.steps.len());
    }
    program.outputs.iter().map(|(fetch, _)| fetch.datum(&values.slots)).collect()
}

/// A program's values during one pass through its steps.
struct Values<'a> {
    program: &'a Program,
    slots: Vec<Slot>,
    /// The size of each root's buffer on the device.
    root_bytes: Vec<u64>,
    /// The values that no evaluation has been given yet. In a loop body those include the inputs.
    unscheduled: Vec<ValueId>,
}

impl<'a> Values<'a> {
    fn new(program: &'a Program, inputs: Vec<Datum>) -> Result<Self> {
        Ok(Self {
            program,
            slots: initial_slots(program, inputs)?,
            root_bytes: vec![0; program.flow.value_count],
            unscheduled: program.flow.inputs.clone(),
        })
    }

    fn unscheduled_arrays(&self) -> Vec<&Array> {
        self.unscheduled
            .iter()
            .filter_map(|&value| self.slots[value].datum())
            .flat_map(Datum::arrays)
            .collect()
    }

    /// Has the pacer make room for what was just built. Returns whether it cut the graph before that.
    fn admit(&mut self, built: BuiltSteps, pacer: &mut Pacer) -> Result<bool> {
        let steps = &self.program.steps;
        let updates = &self.program.plan.steps[built.steps.start].in_place;
        let must_follow = updates.iter().any(|update| update.after_readers);
        let label = &steps[built.steps.end - 1].label;
        let is_cut =
            pacer.admit(label, built.bytes, built.effort, must_follow, || self.unscheduled_arrays())?;
        if is_cut {
            self.unscheduled.clear();
        }
        for (index, check) in built.checks {
            pacer.watch(check, &steps[index].label);
        }
        Ok(is_cut)
    }

    fn note_results(
        &mut self,
        index: usize,
        on_update: &mut dyn FnMut(&InPlace, &Datum) -> Result<()>,
    ) -> Result<()> {
        for &(value, dtype) in self.program.steps[index].outputs.iter().flatten() {
            self.root_bytes[value] = self.slots[value].device_bytes(dtype);
            self.unscheduled.push(value);
        }
        for update in &self.program.plan.steps[index].in_place {
            on_update(update, self.slots[update.result].datum().context("the update has no result")?)?;
        }
        Ok(())
    }

    /// Lets go of what nothing needs after a step.
    fn release_after(&mut self, index: usize, pacer: &mut Pacer) -> Result<()> {
        let plan = &self.program.plan.steps[index];
        for &value in &plan.release {
            self.slots[value].release();
        }
        for detach in &plan.detach {
            let (outcome, work) = mlx::recording(|| self.detach_views(detach));
            outcome?;
            pacer.reserve(work.allocations.total_bytes);
        }
        Ok(())
    }

    /// Replaces the views with copies if that frees enough.
    fn detach_views(&mut self, detach: &Detach) -> Result<()> {
        let arrays = detach.views.iter().filter_map(|&view| self.slots[view].array());
        let view_bytes = arrays.map(|array| array.nbytes() as u64).sum();
        if !worth_detaching(self.root_bytes[detach.root], view_bytes) {
            return Ok(());
        }
        for &view in &detach.views {
            if let Some(array) = self.slots[view].array() {
                self.slots[view] = Slot::Live(array.contiguous()?.into());
                self.unscheduled.push(view);
            }
        }
        self.root_bytes[detach.root] = view_bytes;
        Ok(())
    }
}
