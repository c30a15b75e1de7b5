//! Keeps shape arithmetic on the host, so that reading it never waits for the device.

use super::{Access, Dataflow, Plan, ValueId};

pub fn assign(flow: &Dataflow, plan: &mut Plan) {
    // Walk back from each host read through the steps that the host can evaluate.
    let mut wanted = vec![false; flow.value_count];
    for (step, step_plan) in flow.steps.iter().zip(&mut plan.steps).rev() {
        let on_the_walk = step.host_capable && step.writes.iter().any(|&value| wanted[value]);
        step_plan.feeds_host = on_the_walk;
        for &(value, access) in &step.reads {
            wanted[value] |= access == Access::Host || access == Access::Data && on_the_walk;
        }
    }
    plan.host_inputs = flow.inputs.iter().copied().filter(|&input| wanted[input]).collect();

    // Whatever follows from those inputs, small constants and shapes alone costs the device nothing.
    let mut known = vec![false; flow.value_count];
    plan.host_inputs.iter().chain(&flow.starts_on_host).for_each(|&value| known[value] = true);
    for (step, step_plan) in flow.steps.iter().zip(&mut plan.steps) {
        for &(value, access) in &step.reads {
            if access == Access::Host && !known[value] {
                plan.read_backs.push(value);
                known[value] = true;
            }
        }
        let is_too_large = |&(value, access): &(ValueId, Access)| match flow.declared_sizes.get(value) {
            Some(&Some(size)) => access == Access::Data && !step_plan.host_takes(size),
            _ => false,
        };
        step_plan.on_host = step.host_capable
            && step.uses().all(|value| known[value])
            && !step.reads.iter().any(is_too_large);
        step.writes.iter().for_each(|&value| known[value] = step_plan.on_host);
    }
}
