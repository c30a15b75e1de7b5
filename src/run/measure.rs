//! Learns a run's sizes ahead of it, from a pass that builds and never evaluates.

use anyhow::Result;

use super::executor::initial_slots;
use super::io::inputs::Pins;
use super::io::outputs::copied_bytes;
use super::log::RunLog;
use super::program::Program;
use super::step::NoBodies;
use crate::mlx::{self, CallerMemory};
use crate::ort::Context;
use crate::planner::Footprint;

/// The plan's memory for these inputs. Sizes past a read-back or a body stay unknown.
pub fn measure(program: &Program, context: &Context) -> Result<Footprint> {
    let mut log = RunLog::new(program);
    let build = |caller: &_| {
        let inputs = Pins::default().bind(&program.io, context, caller)?;
        let mut slots = initial_slots(program, inputs)?;
        for (index, step) in program.steps.iter().enumerate() {
            // A step that cannot be built leaves its slots empty, and so do those that depend on it.
            if let Ok(report) = step.build(&program.plan.steps[index], &mut slots, &NoBodies) {
                log.note(program, index, &slots, &report, &[]);
            }
        }
        log.note_output_copies(copied_bytes(
            program.flow.outputs.iter().filter_map(|&value| slots[value].datum()),
        ));
        Ok(())
    };
    mlx::without_evaluating(|| CallerMemory::lend(build))?;
    let (flow, plan) = log.replanned();
    Ok(plan.footprint(&flow, &log.sizes))
}
