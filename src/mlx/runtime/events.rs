//! Writes to the running job's trace. If it has none, nothing here reads a clock or allocates.

use std::time::Instant;

use serde_json::{Value, json};

use super::state;
use crate::trace::Trace;

fn current() -> Option<Trace> {
    state::with(|state| state.trace.clone())
}

/// Sends the job's events to `trace`, or nowhere, for the length of `work`.
pub fn tracing_to<R>(trace: Option<&Trace>, work: impl FnOnce() -> R) -> R {
    state::replacing(|state| &mut state.trace, trace.cloned(), work).0
}

/// Records a span of time, which ends when this is dropped.
#[must_use]
pub struct Timer(Option<OpenSpan>);

struct OpenSpan {
    trace: Trace,
    name: &'static str,
    start: Instant,
    args: Value,
}

pub fn span(name: &'static str) -> Timer {
    span_with(name, || json!({}))
}

pub fn span_with(name: &'static str, args: impl FnOnce() -> Value) -> Timer {
    Timer(current().map(|trace| OpenSpan { trace, name, start: Instant::now(), args: args() }))
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(open) = self.0.take() {
            open.trace.span(open.name, open.start, open.args);
        }
    }
}

/// Records a fact.
pub fn instant(name: &str, args: impl FnOnce() -> Value) {
    if let Some(trace) = current() {
        trace.instant(name, args());
    }
}

/// Adds a point to a graph, with a series for each of the object's numbers.
pub fn counter(name: &str, series: impl FnOnce() -> Value) {
    if let Some(trace) = current() {
        trace.counter(name, series());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_trace_no_event_is_built() {
        drop(span_with("span", || unreachable!()));
        instant("instant", || unreachable!());
        counter("counter", || unreachable!());
    }
}
