//! Plans for random graphs, replayed on reference-counted buffers that know nothing of roots.

use std::cell::Cell;
use std::rc::{Rc, Weak};

use fastrand::Rng;

use super::*;

const MIB: u64 = 1 << 20;

fn step(reads: &[ValueId], writes: &[ValueId]) -> Step {
    let reads = reads.iter().map(|&value| (value, Access::Data)).collect();
    Step { reads, writes: writes.to_vec(), ..Step::default() }
}

/// Values 0 and 1 are inputs and 2 is a constant.
fn random_flow(rng: &mut Rng) -> (Dataflow, Sizes) {
    let mut flow = Dataflow { inputs: vec![0, 1], ..Dataflow::default() };
    let mut bytes = vec![8 * MIB; 3];
    for _ in 0..rng.usize(1..120) {
        let next = bytes.len();
        let pick = |rng: &mut Rng| {
            let oldest = if rng.u8(..5) == 0 { 0 } else { next.saturating_sub(4) };
            rng.usize(oldest..next)
        };
        let first = pick(rng);
        let mut new = step(&[first], &[next]);
        match rng.u8(..4) {
            0 | 1 => {
                new.writes = (next..next + rng.usize(1..4)).collect();
                for &view in &new.writes {
                    flow.views.insert(view, first);
                    bytes.push(bytes[first] >> rng.u8(..5));
                }
            }
            2 => {
                new.reads.push((pick(rng), Access::Data));
                new.updates.push((first, next));
                bytes.push(bytes[first]);
            }
            _ => {
                new.reads.push((pick(rng), [Access::Data, Access::Host, Access::Shape][rng.usize(..3)]));
                bytes.push(rng.u64(1..16) * MIB);
            }
        }
        flow.steps.push(new);
    }
    flow.value_count = bytes.len();
    flow.outputs = (0..rng.usize(1..4)).map(|_| rng.usize(..bytes.len())).collect();
    let sizes = Sizes { values: bytes.into_iter().map(Some).collect(), scratch: vec![0; flow.steps.len()] };
    (flow, sizes)
}

struct Buffer {
    bytes: u64,
    /// The value that allocated it, unless it is the caller's or a constant.
    owner: Option<ValueId>,
    overwritten: Cell<bool>,
}

/// Replays the plan, asserting that it is safe and tight. Returns the peak and the detaches seen.
fn simulate(flow: &Dataflow, plan: &Plan, sizes: &Sizes) -> (u64, usize) {
    let size = |value: ValueId| sizes.values[value].unwrap();
    let needed_after = |value: ValueId, index: usize| {
        flow.outputs.contains(&value)
            || flow.steps[index + 1..].iter().any(|step| step.uses().any(|v| v == value))
    };
    let allocate = |bytes, owner| Rc::new(Buffer { bytes, owner, overwritten: Cell::new(false) });
    let live_bytes = |all: &[Weak<Buffer>]| -> u64 {
        all.iter().filter_map(Weak::upgrade).filter(|buffer| !buffer.overwritten.get()).map(|b| b.bytes).sum()
    };
    let mut handles: Vec<_> =
        (0..flow.value_count).map(|value| (value < 3).then(|| allocate(0, None))).collect();
    let borrowed: Vec<_> =
        flow.inputs.iter().map(|&input| Rc::downgrade(handles[input].as_ref().unwrap())).collect();
    let _pins: Vec<_> = plan.pinned.iter().map(|&value| handles[value].clone()).collect();
    let mut all = Vec::new();
    let mut peak = 0;
    let mut detaches = 0;

    for (index, (step, step_plan)) in flow.steps.iter().zip(&plan.steps).enumerate() {
        for value in step.uses() {
            assert!(
                !handles[value].as_ref().expect("read after release").overwritten.get(),
                "read after overwrite"
            );
        }
        for update in &step_plan.in_place {
            let buffer = handles[update.operand].as_ref().unwrap();
            assert!(!Rc::ptr_eq(buffer, handles[2].as_ref().unwrap()), "overwrote a constant");
            let readers = step.uses().filter(|&value| Rc::ptr_eq(handles[value].as_ref().unwrap(), buffer));
            assert_eq!(readers.count(), 1, "overwrote the step's other operand");
            buffer.overwritten.set(true);
        }
        for &value in &step.writes {
            handles[value] = match flow.views.source_of(value) {
                Some(source) => handles[source].clone(),
                None => Some(allocate(size(value), Some(value))).inspect(|new| all.push(Rc::downgrade(new))),
            };
        }
        peak = peak.max(live_bytes(&all));

        let before: Vec<_> = all.iter().filter_map(Weak::upgrade).filter_map(|buffer| buffer.owner).collect();
        step_plan
            .release
            .iter()
            .for_each(|&value| assert!(handles[value].take().is_some(), "released twice"));
        let after: Vec<_> = all.iter().filter_map(Weak::upgrade).filter_map(|buffer| buffer.owner).collect();
        for owner in before {
            assert_eq!(
                step_plan.free.contains(&owner),
                !after.contains(&owner),
                "root {owner} at step {index}"
            );
        }
        for (value, handle) in handles.iter().enumerate().skip(3) {
            assert!(handle.is_none() || needed_after(value, index), "value {value} outlived its last use");
        }
        assert!(
            borrowed.iter().all(|buffer| buffer.strong_count() > 0),
            "MLX could reuse the caller's memory"
        );

        for detach in &step_plan.detach {
            let buffer = handles[detach.views[0]].clone().unwrap();
            assert_eq!(
                Rc::strong_count(&buffer),
                detach.views.len() + 1,
                "detaching would not free the root"
            );
            let copies = detach.views.iter().map(|&view| size(view)).sum();
            if worth_detaching(buffer.bytes, copies) {
                let copy = allocate(copies, buffer.owner);
                all.push(Rc::downgrade(&copy));
                peak = peak.max(live_bytes(&all));
                detach.views.iter().for_each(|&view| handles[view] = Some(copy.clone()));
                detaches += 1;
            }
        }
    }
    for &output in &flow.outputs {
        assert!(!handles[output].as_ref().expect("released an output").overwritten.get());
    }
    (peak, detaches)
}

#[test]
fn plans_agree_with_reference_counting() {
    let mut updates = 0;
    let mut detaches = 0;
    let mut cuts = 0;
    for seed in 0..400 {
        let (flow, sizes) = random_flow(&mut Rng::with_seed(seed));
        let plan = Plan::new(&flow);
        let (peak, detached) = simulate(&flow, &plan, &sizes);
        assert_eq!(plan.footprint(&flow, &sizes).peak_bytes, peak, "seed {seed}");
        updates += plan.steps.iter().map(|step| step.in_place.len()).sum::<usize>();
        cuts += plan.steps.iter().filter(|step| step.cut).count();
        detaches += detached;
    }
    assert!(updates > 100 && detaches > 100 && cuts > 100, "{updates} {detaches} {cuts}");
}

#[test]
fn the_footprint_counts_reuse_views_and_unknown_sizes() {
    let flow = Dataflow {
        value_count: 6,
        steps: (0..5).map(|value| step(&[value], &[value + 1])).collect(),
        inputs: vec![0],
        outputs: vec![5],
        views: ViewMap::from_pairs([(2, 1)]),
        ..Dataflow::default()
    };
    let values = vec![Some(10), Some(10), Some(10), Some(10), Some(10), None];
    let footprint = Plan::new(&flow).footprint(&flow, &Sizes { values, scratch: vec![0, 0, 0, 3, 0] });
    assert_eq!(
        footprint,
        Footprint { peak_bytes: 23, unreused_bytes: 33, view_bytes: 10, unknown_values: 1 }
    );
}

#[test]
fn only_data_dependent_host_reads_are_read_backs() {
    let hosted = |step: Step| Step { host_capable: true, ..step };
    let reading = |reads: &[(ValueId, Access)], value| Step { reads: reads.to_vec(), ..step(&[], &[value]) };
    let flow = Dataflow {
        value_count: 9,
        steps: vec![
            hosted(step(&[0], &[3])),
            hosted(reading(&[(3, Access::Shape)], 4)),
            hosted(step(&[4, 1, 2], &[5])),
            reading(&[(3, Access::Data), (5, Access::Host)], 6),
            hosted(step(&[6], &[7])),
            reading(&[(7, Access::Host)], 8),
        ],
        inputs: vec![0, 1],
        outputs: vec![8],
        starts_on_host: vec![2],
        ..Dataflow::default()
    };
    let plan = Plan::new(&flow);
    assert_eq!(
        plan.steps.iter().map(|step| step.on_host).collect::<Vec<_>>(),
        [false, true, true, false, false, false]
    );
    assert_eq!((plan.host_inputs, plan.read_backs), (vec![1], vec![7]));
}

#[test]
fn cuts_fall_where_fewest_roots_are_live() {
    // Blocks of four steps with a skip connection: one root is live only at each block's end.
    let block = |x| {
        [
            step(&[x], &[x + 1]),
            step(&[x + 1], &[x + 2]),
            step(&[x + 2], &[x + 3]),
            step(&[x, x + 3], &[x + 4]),
        ]
    };
    let steps = (0..50).flat_map(|index| block(4 * index)).collect();
    let flow =
        Dataflow { value_count: 201, steps, inputs: vec![0], outputs: vec![200], ..Dataflow::default() };
    let cuts: Vec<_> =
        Plan::new(&flow).steps.iter().enumerate().filter(|(_, step)| step.cut).map(|(at, _)| at).collect();
    assert!(cuts.len() >= 3 && cuts.iter().all(|at| at % 4 == 3), "{cuts:?}");
    assert!(cuts[0] < 12, "the device idles until step {}", cuts[0]);
}

#[test]
fn any_order_chosen_runs_each_step_once_and_after_its_operands() {
    for seed in 0..200 {
        let (flow, _) = random_flow(&mut Rng::with_seed(seed));
        let mut written = vec![0, 1, 2];
        for index in order(&flow) {
            assert!(flow.steps[index].reads.iter().all(|(value, _)| written.contains(value)), "seed {seed}");
            written.extend(&flow.steps[index].writes);
        }
        written.sort();
        assert!(written.into_iter().eq(0..flow.value_count), "seed {seed}");
    }
}

#[test]
fn a_last_reader_is_not_put_off() {
    // A chain 0 -> 1 -> 2 -> 3, and only then a summary of each link.
    let steps =
        vec![step(&[0], &[1]), step(&[1], &[2]), step(&[2], &[3]), step(&[1], &[4]), step(&[2], &[5])];
    let flow =
        Dataflow { value_count: 6, steps, inputs: vec![0], outputs: vec![3, 4, 5], ..Dataflow::default() };
    assert_eq!(order(&flow), [0, 1, 3, 2, 4]);
}
