//! One lifetime for each root, and what follows from it: releases, updates in place and detaches.

use std::collections::{BTreeSet, HashMap};

use super::{Dataflow, Detach, InPlace, Plan, ValueId};

/// With more live views than this, copying them all seldom saves anything.
const MOST_DETACHED_VIEWS: usize = 4;

/// Returns how many computed roots are live after each step.
pub fn assign(flow: &Dataflow, plan: &mut Plan) -> Vec<usize> {
    let end = flow.steps.len();
    let roots = &plan.roots;
    let mut last_use = vec![0; flow.value_count];
    let mut computed = vec![false; flow.value_count];
    for (index, step) in flow.steps.iter().enumerate() {
        step.uses().chain(step.writes.iter().copied()).for_each(|value| last_use[value] = index);
        step.writes.iter().for_each(|&value| computed[value] = true);
    }
    flow.outputs.iter().for_each(|&value| last_use[value] = end);

    let mut root_last_use = last_use.clone();
    for (value, &root) in roots.iter().enumerate() {
        root_last_use[root] = root_last_use[root].max(last_use[value]);
    }
    let mut is_input = vec![false; flow.value_count];
    flow.inputs.iter().for_each(|&value| is_input[value] = true);

    let mut live: HashMap<ValueId, BTreeSet<ValueId>> = HashMap::new();
    let mut was_read = vec![false; flow.value_count];
    let mut live_roots = Vec::with_capacity(end);
    for (index, (step, step_plan)) in flow.steps.iter().zip(&mut plan.steps).enumerate() {
        for &(operand, result) in &step.updates {
            let root = roots[operand];
            let read_once = step.uses().filter(|&value| roots[value] == root).count() == 1;
            if (computed[root] || is_input[root]) && root_last_use[root] == index && read_once {
                step_plan.in_place.push(InPlace { operand, result, after_readers: was_read[root] });
            }
        }
        if step.updates.is_empty() && step.writes.iter().all(|&value| roots[value] == value) {
            let is_view = |&value: &ValueId| roots[value] != value && computed[roots[value]];
            step_plan.view_operands = step.uses().filter(is_view).collect();
        }
        for root in step.uses().map(|value| roots[value]) {
            was_read[root] |= step.writes.iter().any(|&value| roots[value] != root);
        }
        for &value in step.writes.iter().filter(|&&value| computed[roots[value]]) {
            live.entry(roots[value]).or_default().insert(value);
        }

        let touched = step.uses().chain(step.writes.iter().copied());
        let ended = touched.filter(|&value| last_use[value] == index && (computed[value] || is_input[value]));
        step_plan.release = ended.collect::<BTreeSet<_>>().into_iter().collect();
        let mut thinned = BTreeSet::new();
        for value in &step_plan.release {
            if let Some(members) = live.get_mut(&roots[*value]) {
                members.remove(value);
                thinned.insert(roots[*value]);
            }
        }
        for root in thinned {
            let members = &live[&root];
            // A copy pays only if the root would outlast the next step.
            let lingers = root_last_use[root] > index + 1;
            if members.is_empty() {
                live.remove(&root);
                step_plan.free.push(root);
            } else if lingers && !members.contains(&root) && members.len() <= MOST_DETACHED_VIEWS {
                step_plan.detach.push(Detach { root, views: members.iter().copied().collect() });
            }
        }
        live_roots.push(live.len());
    }
    live_roots
}
