//! Rewrites, binds and plans a session's partitions, and loads their weights.

use anyhow::{Context, Result};

use super::host_tables::{self, Stage};
use crate::bind::Rules;
use crate::config::Config;
use crate::ir::Graph;
use crate::mlx::scheduler::SessionId;
use crate::mlx::{self, Device, Owned, events};
use crate::report::gpu_capture::CaptureRequest;
use crate::report::observer::Observer;
use crate::report::{explain, log};
use crate::run::{Program, Weights};
use crate::trace::Trace;
use crate::{budget, ops, rewrite};

/// What a session's partitions have in common.
pub struct Loader {
    pub session: SessionId,
    pub config: Config,
    pub device: Device,
    pub trace: Option<Trace>,
    pub capture: Option<CaptureRequest>,
}

pub(super) struct Loaded {
    pub program: Program,
    pub observer: Observer,
    /// Last, so that it trims the buffer cache after the weights have gone into it.
    pub buffer_cache: budget::BufferCacheShare,
}

impl Loader {
    pub fn rules<'a>(&self, exclude: &'a [String]) -> Rules<'a> {
        Rules { find: ops::find, device: self.device, exclude }
    }

    pub fn flush_trace(&self) -> Result<()> {
        self.trace.iter().try_for_each(Trace::flush).context("cannot write the trace")
    }

    /// Runs `work`, whose loads share their weights, on MLX's thread.
    pub fn loading<R: Send>(&self, work: impl FnOnce(&mut Weights) -> Result<R> + Send) -> Result<R> {
        mlx::on_owner(self.device, || {
            let outcome = events::tracing_to(self.trace.as_ref(), || work(&mut Weights::default()));
            budget::trim_buffer_cache()?;
            self.flush_trace()?;
            outcome
        })
    }

    /// `partition` is the graph's number in its session.
    pub(super) fn load(
        &self,
        mut graph: Graph,
        partition: usize,
        weights: &mut Weights,
    ) -> Result<Owned<Loaded>> {
        let _span = events::span("load");
        let nodes = graph.nodes.len();
        let rules = self.rules(&[]);
        host_tables::mark(&mut graph, &rules, Stage::Compiling);
        let rewrites = rewrite::apply(&mut graph, &rules, self.config.precision);
        let mut program = Program::load(&graph, rules.bind(&graph)?, weights)?;
        if !self.config.never_compiles {
            program.enable_compiling();
        }
        log::compiled(&self.config, &program, &rewrites);
        self.trace.iter().for_each(|trace| explain::partition(trace, partition, nodes, &program, &rewrites));
        let observer = Observer {
            partition,
            verbose: self.config.verbose,
            trace: self.trace.clone(),
            capture: self.capture.clone(),
            seen: Default::default(),
        };
        Ok(Owned::new(Loaded { program, observer, buffer_cache: Default::default() }))
    }
}
