//! Runs a partition on the caller's inputs and outputs.

mod outputs;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr;

use anyhow::{Context as _, Result};
use itertools::Itertools;

use self::outputs::{Delivery, overlap};
use crate::bind::Datum;
use crate::ir::Shape;
use crate::mlx::{Array, Loans, Memory, counters};
use crate::ort::{Context, Input};
use crate::planner::InPlace;
use crate::run::pacer::Pacer;
use crate::run::{Program, executor};
use crate::trace;

/// Below this, copying an input is cheaper than wrapping it.
const LEAST_BORROWED_BYTES: usize = 64 << 10;

fn inputs<'a>(program: &Program, context: &'a Context) -> Result<Vec<Input<'a>>> {
    (0..program.flow.inputs.len()).map(|index| context.input(index)).collect()
}

pub fn input_shapes(program: &Program, context: &Context) -> Result<Vec<Shape>> {
    Ok(inputs(program, context)?.into_iter().map(|input| input.shape).collect())
}

/// The inputs as arrays, on the caller's own memory where that pays.
pub(in crate::run) fn lend<'a>(
    program: &Program,
    context: &'a Context,
    loans: &Loans<'a>,
) -> Result<Vec<(Array, Memory<'a>)>> {
    let updated =
        program.plan.steps.iter().flat_map(|step| &step.in_place).map(|update| update.operand).collect_vec();
    let lend = |(Input { dtype, shape, memory }, value): (Input<'a>, &usize)| {
        let array = if updated.contains(value) {
            loans.cache(dtype, &shape, memory)
        } else if memory.len() >= LEAST_BORROWED_BYTES {
            loans.borrow(dtype, &shape, memory)
        } else {
            loans.copy(dtype, &shape, memory)
        };
        Ok((array?, memory))
    };
    inputs(program, context)?.into_iter().zip(&program.flow.inputs).map(lend).collect()
}

pub fn run(program: &Program, context: &Context) -> Result<()> {
    // Declared first and so dropped last: after `loans` has waited for the device, also on errors.
    let mut pins = HashMap::new();
    let loans = Loans::default();
    let clock = (counters::BuildClock::start(), trace::span("build"));
    counters::take_built();

    let lent = lend(program, context, &loans)?;
    let mut by_value: HashMap<_, _> = program.flow.inputs.iter().copied().zip(lent.iter().cloned()).collect();
    pins.extend(program.plan.pinned.iter().filter_map(|value| by_value.remove_entry(value)));
    drop(by_value);

    // An input may be overwritten only if the caller bound its updated self to the same buffer.
    let mut unpin = |update: &InPlace, result: &Datum| {
        let output = program.flow.outputs.iter().position(|&output| output == update.result);
        if let (Some((array, memory)), Some(output)) = (pins.get(&update.operand), output)
            && array.shape() == result.shape()
            && ptr::eq(context.output(output, result.shape())?, *memory)
            && pins.values().filter(|(_, other)| overlap(memory, other)).count() == 1
        {
            pins.remove(&update.operand);
        }
        Ok(())
    };
    let pacer = RefCell::new(Pacer::new());
    let inputs = lent.into_iter().map(|(array, _)| array.into()).collect();
    let outputs = executor::execute(program, inputs, &pacer, &mut unpin)?;

    let delivery = |(index, datum): (usize, Datum)| {
        let target = || context.output(index, datum.shape());
        let delivery =
            datum.array().and_then(|result| Delivery::new(result, program.outputs[index].1, target));
        delivery.with_context(|| program.maker_of(index))
    };
    let deliveries: Vec<_> = outputs.into_iter().enumerate().map(delivery).try_collect()?;
    drop(clock);
    pacer.into_inner().finish(deliveries.iter().flat_map(Delivery::arrays).collect())?;
    let _span = trace::span("copy outputs");
    Delivery::complete(deliveries)
}
