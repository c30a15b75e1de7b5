//! What ran where, and why.

mod capture;
pub mod facts;
mod watch;

use std::io::Write;

use anyhow::Result;
pub use capture::CaptureRequest;
use log::Level;
pub use watch::Watch;

use crate::budget;
use crate::config::Config;
use crate::ir::Node;
use crate::mlx::memory::{self, Limit};
use crate::mlx::{self, Device};
use crate::planner::Footprint;
use crate::run::Program;

/// The target of what `verbose` and `claim_debug` ask for, which shows whatever `RUST_LOG` says.
const REQUESTED: &str = "ort_mlx";

pub fn start_logging() {
    let mut builder = env_logger::Builder::new();
    builder
        .filter_level(log::LevelFilter::Off)
        .parse_default_env()
        .filter_module(REQUESTED, log::LevelFilter::Info);
    builder.format(|out, record| writeln!(out, "[ort-mlx {}] {}", record.level(), record.args()));
    // Registering again finds the logger already set.
    let _ = builder.try_init();
}

fn say(requested: bool, message: std::fmt::Arguments) {
    if requested {
        log::info!(target: REQUESTED, "{message}");
    } else {
        log::log!(Level::Debug, "{message}");
    }
}

pub fn refusal(config: &Config, node: &Node, reason: &anyhow::Error) {
    say(config.claim_debug, format_args!("refused {node}: {reason:#}"));
}

pub fn claims(config: &Config, device: Device, groups: &[Vec<usize>], offered: usize) {
    let claimed: usize = groups.iter().map(Vec::len).sum();
    say(
        config.verbose,
        format_args!("claimed {claimed} of {offered} nodes for {device}; partitions: {}", groups.len()),
    );
}

pub fn compiled(config: &Config, program: &Program, rewrites: &[&str]) {
    use itertools::Itertools;
    let plan = program.plan();
    let (steps, on_host) = (plan.steps.len(), plan.steps.iter().filter(|step| step.on_host).count());
    let rewrites = rewrites
        .iter()
        .sorted()
        .dedup_with_count()
        .map(|(count, name)| format!("{name} x{count}"))
        .join(", ");
    let read_backs = plan.read_backs.len();
    say(
        config.verbose,
        format_args!(
            "compiled {steps} steps, {on_host} on the host; read-backs: {read_backs}; rewrites: [{rewrites}]"
        ),
    );
}

pub fn memory_plan(footprint: Footprint) {
    let Footprint { peak_bytes, unreused_bytes, view_bytes, unknown_values } = footprint;
    say(
        true,
        format_args!(
            "memory plan: peak {peak_bytes} bytes, {unreused_bytes} with no reuse, {view_bytes} saved by views; \
             values of unknown size: {unknown_values}"
        ),
    );
}

/// `OrtMlxBudget` in the C header.
#[repr(C)]
pub struct Budget {
    is_set: bool,
    bytes: u64,
}

/// `OrtMlxMemoryStats` in the C header.
#[repr(C)]
pub struct MemoryStats {
    active_bytes: u64,
    peak_bytes: u64,
    cache_bytes: u64,
    budgets: [Budget; 3],
}

impl MemoryStats {
    pub fn now() -> Result<Self> {
        mlx::ensure_started()?;
        let budgets = [Limit::Wired, Limit::Cache, Limit::Memory].map(budget::in_force);
        Ok(Self {
            active_bytes: memory::active_bytes()? as u64,
            peak_bytes: memory::peak_bytes()? as u64,
            cache_bytes: memory::cache_bytes()? as u64,
            budgets: budgets
                .map(|bytes| Budget { is_set: bytes.is_some(), bytes: bytes.unwrap_or(0) as u64 }),
        })
    }
}
