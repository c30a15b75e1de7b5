//! What `ort-mlx explain` reads: a session's refusals, partitions and memory plans, as trace events.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::ir::Node;
use crate::mlx::memory;
use crate::planner::{Access, Buffer, Footprint};
use crate::run::{NodeName, Program, RunLog};
use crate::trace::Trace;

fn node(node: &NodeName) -> Value {
    json!({ "name": node.name, "op_type": node.op_type })
}

fn read_back(maker: &NodeName, reader: &NodeName) -> Value {
    let mut facts = node(maker);
    facts["needed_by"] = node(reader);
    facts
}

pub fn refusal(trace: &Trace, refused: &Node, reason: &anyhow::Error) {
    let mut node = node(&refused.into());
    node["domain"] = if refused.domain.is_empty() { "ai.onnx" } else { &refused.domain }.into();
    trace.instant("refusal", json!({ "node": node, "reason": format!("{reason:#}") }));
}

/// `nodes` is their number before the rewrites.
pub fn partition(trace: &Trace, number: usize, nodes: usize, program: &Program, rewrites: &[&str]) {
    let steps = &program.plan().steps;
    let facts = json!({
        "partition": number,
        "nodes": nodes,
        "steps": steps.len(),
        "host_steps": steps.iter().filter(|step| step.on_host).count(),
        "rewrites": rewrites.iter().counts(),
        "read_backs": read_backs(program),
        "has_bodies": program.bodies().next().is_some(),
    });
    trace.instant("partition", facts);
}

fn read_backs(program: &Program) -> Vec<Value> {
    let own = program.plan().read_backs.iter().filter_map(|&value| {
        let maker = program.step_that_writes(value)?;
        let reader =
            program.flow().steps.iter().position(|step| step.reads.contains(&(value, Access::Host)))?;
        Some(read_back(program.node(maker), program.node(reader)))
    });
    own.chain(program.bodies().flat_map(read_backs)).collect()
}

/// Whether a run may take well over its planned peak, however it is paced.
pub fn is_lower_bound(program: &Program, footprint: Footprint) -> bool {
    let has_bodies = program.bodies().next().is_some();
    has_bodies || footprint.unknown_values > 0 || memory::hidden_scratch_matters(footprint.peak_bytes)
}

/// The memory plan at the sizes of a partition's first run, and where that run's steps were computed.
pub fn first_run(trace: &Trace, number: usize, program: &Program, log: &RunLog) {
    let sizes = &log.sizes;
    let (flow, plan) = &log.replanned();
    let timeline = plan.timeline(flow, sizes);
    let mut last_use = vec![0; flow.value_count];
    for (index, step) in flow.steps.iter().enumerate() {
        step.uses().chain(step.writes.iter().copied()).for_each(|value| last_use[value] = index);
    }
    flow.outputs.iter().for_each(|&value| last_use[value] = flow.steps.len().saturating_sub(1));
    let written = flow
        .steps
        .iter()
        .enumerate()
        .flat_map(|(index, step)| step.writes.iter().map(move |&value| (index, value)));
    let views = written
        .filter(|&(_, value)| plan.roots[value] != value)
        .into_group_map_by(|&(_, value)| plan.roots[value]);

    let buffer = |&Buffer { root, bytes, first, last }: &Buffer| {
        let views = views
            .get(&root)
            .into_iter()
            .flatten()
            .filter(|&&(made, view)| made <= last && last_use[view] >= first);
        let view = |&(made, view): &(usize, usize)| json!({ "first": made.max(first), "last": last_use[view].min(last), "bytes": sizes.values[view] });
        let views = views.map(view).collect_vec();
        json!({ "node": node(program.node(first)), "bytes": bytes, "first": first, "last": last, "views": views })
    };
    let Footprint { peak_bytes, unreused_bytes, view_bytes, .. } = timeline.footprint;
    let facts = json!({
        "partition": number,
        "peak_bytes": peak_bytes,
        "is_lower_bound": is_lower_bound(program, timeline.footprint),
        "unreused_bytes": unreused_bytes,
        "view_bytes": view_bytes,
        "peak_node": timeline.step_bytes.iter().position(|&bytes| bytes == peak_bytes).map(|step| node(program.node(step))),
        "host_steps": log.host_steps,
        "read_backs": log.read_backs.iter().map(|(maker, reader)| read_back(maker, reader)).collect_vec(),
        "step_bytes": timeline.step_bytes,
        "buffers": timeline.buffers.iter().map(buffer).collect_vec(),
    });
    trace.instant("memory plan", facts);
}
