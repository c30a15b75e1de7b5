//! The messages on standard error.

use crate::config::Config;
use crate::ir::Node;
use crate::mlx::Device;
use crate::planner::Footprint;
use crate::run::Program;
use log::Level;
use std::io::Write;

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
    let Node { name, domain, op_type, .. } = node;
    let dot = if domain.is_empty() { "" } else { "." };
    say(config.claim_debug, format_args!("refused node {name:?} ({domain}{dot}{op_type}): {reason:#}"));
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
    let steps = plan.steps.len();
    let on_host = plan.steps.iter().filter(|step| step.on_host).count();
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

pub fn memory_plan(footprint: Footprint, is_lower_bound: bool) {
    let Footprint { peak_bytes, unreused_bytes, view_bytes, unknown_values } = footprint;
    say(
        true,
        format_args!(
            "memory plan: peak {peak_bytes} bytes, {unreused_bytes} with no reuse, {view_bytes} saved by views; \
             values of unknown size: {unknown_values}"
        ),
    );
    say(is_lower_bound, format_args!("that peak is a lower bound, so measure peak_bytes too"));
}
