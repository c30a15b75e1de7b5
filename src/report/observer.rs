//! What a partition reports about its runs: the logged plan, the trace and the GPU capture.

use std::cell::{Cell, RefCell};

use anyhow::Result;
use serde_json::json;

use super::gpu_capture::CaptureRequest;
use super::{explain, log};
use crate::ir::Shape;
use crate::mlx::memory;
use crate::ort::Context;
use crate::run::{self, Program};
use crate::trace::{self, Trace};

pub struct Watch {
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
    is_plan_traced: Cell<bool>,
}

impl Watch {
    pub fn run(&self, program: &Program, context: &Context, run: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.verbose {
            let shapes = Some(run::input_shapes(program, context)?);
            if self.seen.logged_shapes.replace(shapes.clone()) != shapes {
                log::memory_plan(run::measure(program, context)?);
            }
        }
        let _capture = self.capture.as_ref().and_then(|request| request.start(context));
        // Also without a trace, so that this run stays out of one that it interrupts.
        let spanned = || {
            trace::during(self.trace.as_ref(), || {
                let _span = trace::span_with("run", || json!({ "partition": self.partition }));
                memory::trace_counters();
                let outcome = run();
                memory::trace_counters();
                outcome
            })
        };
        let Some(trace) = &self.trace else { return spanned() };
        let outcome = if self.seen.is_plan_traced.replace(true) {
            spanned()
        } else {
            run::observe(program, spanned)
                .map(|sizes| explain::memory_plan(trace, self.partition, program, &sizes))
        };
        if let Err(error) = trace.flush() {
            context.warn(&format!("the trace ends here, because its file cannot be written: {error}"));
        }
        outcome
    }
}
