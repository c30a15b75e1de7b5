//! Reorders steps so that a buffer's last reader runs as soon as it can.
//!
//! ONNX Runtime's order may put off a small slice or reduction of each layer until the end, and so
//! hold every layer's result. Running a last reader early trades one live buffer for another.

use super::Dataflow;

/// Indices of the steps, each after those that it depends on.
pub fn order(flow: &Dataflow) -> Vec<usize> {
    let mut readers = vec![Vec::new(); flow.value_count];
    let mut unwritten = vec![false; flow.value_count];
    for (index, step) in flow.steps.iter().enumerate().rev() {
        step.uses().for_each(|value| readers[value].push(index));
        step.writes.iter().for_each(|&value| unwritten[value] = true);
    }
    readers.iter_mut().for_each(Vec::dedup);
    let mut freeable = unwritten.clone();
    flow.outputs.iter().for_each(|&value| freeable[value] = false);
    let mut readers_left: Vec<_> = readers.iter().map(Vec::len).collect();

    let mut order = Vec::new();
    let mut done = vec![false; flow.steps.len()];
    let mut next: Vec<_> = (0..flow.steps.len()).rev().collect();
    while let Some(index) = next.pop() {
        let step = &flow.steps[index];
        if done[index] || step.reads.iter().any(|&(value, _)| unwritten[value]) {
            continue;
        }
        done[index] = true;
        order.push(index);
        step.writes.iter().for_each(|&value| unwritten[value] = false);
        let mut used: Vec<_> = step.uses().collect();
        used.sort_unstable();
        used.dedup();
        used.iter().for_each(|&value| readers_left[value] -= 1);
        // Operands go on top: freeing an old buffer comes before carrying on with a new one.
        for &value in
            step.writes.iter().chain(&used).filter(|&&value| freeable[value] && readers_left[value] == 1)
        {
            next.extend(readers[value].iter().find(|&&reader| !done[reader]));
        }
    }
    order
}
