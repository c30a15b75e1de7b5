//! One run of a partition, from the caller's inputs to the caller's outputs.

use anyhow::{Context as _, Result};

use super::executor::{self, Run};
use super::io::inputs::{self, Pins};
use super::io::outputs::Delivery;
use super::log::RunLog;
use super::program::Program;
use crate::bind::Datum;
use crate::ir::Shape;
use crate::mlx::{CallerMemory, counters, events};
use crate::ort::Context;
use crate::planner::InPlace;

pub fn input_shapes(program: &Program, context: &Context) -> Result<Vec<Shape>> {
    inputs::shapes(&program.io, context)
}

/// If there is a `log`, it hears what each step did.
pub fn run(program: &Program, context: &Context, log: Option<&mut RunLog>) -> Result<()> {
    // These outlast `lend`, which waits for the device, after an error too.
    let mut pins = Pins::default();
    CallerMemory::lend(|caller| {
        let run = Run::new(log);
        let deliveries = counters::building(|| {
            let _span = events::span("build");
            let inputs = pins.bind(&program.io, context, caller)?;
            let mut on_update = |update: &InPlace, result: &Datum| {
                let Some(&(input, output)) = program.io.updates.get(&update.operand) else { return Ok(()) };
                pins.release_for_update(input, result.shape(), || context.output(output, result.shape()))
            };
            let results = executor::execute(program, inputs, &run, &mut on_update)?;
            run.admit_outputs(&results)?;
            deliveries(program, context, results)
        })?;
        Delivery::aim(&deliveries, pins.memories(), caller)?;
        run.finish(deliveries.iter().flat_map(Delivery::arrays).collect())?;
        let _span = events::span("copy outputs");
        Delivery::complete(deliveries)
    })
}

fn deliveries<'a>(program: &Program, context: &'a Context, results: Vec<Datum>) -> Result<Vec<Delivery<'a>>> {
    let mut deliveries = Vec::with_capacity(results.len());
    for (index, result) in results.into_iter().enumerate() {
        let (_, dtype) = program.outputs[index];
        let target = || context.output(index, result.shape());
        let delivery = Delivery::new(&result, dtype, target);
        deliveries.push(delivery.with_context(|| program.maker_of(index))?);
    }
    Ok(deliveries)
}
