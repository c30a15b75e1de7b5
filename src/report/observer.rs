//! What a partition reports about its runs: the logged plan, the trace and the GPU capture.

use std::cell::{Cell, RefCell};

use anyhow::Result;
use serde_json::json;

use super::gpu_capture::CaptureRequest;
use super::{explain, log};
use crate::ir::Shape;
use crate::mlx::{events, memory};
use crate::ort::Context;
use crate::run::{self, Program, RunLog};
use crate::trace::Trace;

pub struct Observer {
    /// The partition's number in its session.
    pub partition: usize,
    pub verbose: bool,
    pub trace: Option<Trace>,
    pub capture: Option<CaptureRequest>,
    pub seen: Seen,
}

#[derive(Default)]
pub struct Seen {
    /// The input shapes that the memory plan was last logged for.
    logged_shapes: RefCell<Option<Vec<Shape>>>,
    has_run: Cell<bool>,
}

impl Observer {
    /// Calls `run`, with a log to fill in if the trace has yet to hear what a run does.
    pub fn run(
        &self,
        program: &Program,
        context: &Context,
        run: impl FnOnce(Option<&mut RunLog>) -> Result<()>,
    ) -> Result<()> {
        if self.verbose {
            let shapes = Some(run::input_shapes(program, context)?);
            if self.seen.logged_shapes.replace(shapes.clone()) != shapes {
                let footprint = run::measure(program, context)?;
                log::memory_plan(footprint, explain::is_lower_bound(program, footprint));
            }
        }
        let _capture = self.capture.as_ref().and_then(|request| request.start(context));
        let Some(trace) = &self.trace else { return run(None) };
        let is_first_run = !self.seen.has_run.replace(true);
        let mut run_log = is_first_run.then(|| RunLog::new(program));
        let outcome = events::tracing_to(Some(trace), || {
            let _span = events::span_with("run", || json!({ "partition": self.partition }));
            memory::trace_counters();
            let outcome = run(run_log.as_mut());
            memory::trace_counters();
            outcome
        });
        if let (Ok(()), Some(run_log)) = (&outcome, &run_log) {
            explain::first_run(trace, self.partition, program, run_log);
        }
        if let Err(error) = trace.flush() {
            context.warn(&format!("the trace ends here, because its file cannot be written: {error}"));
        }
        outcome
    }
}
