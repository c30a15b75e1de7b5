//! A stretch of steps that is compiled once and then replayed as one.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::bind::Datum;
use crate::ir::{DType, Shape, Tensor, ValueId};
use crate::mlx::{Array, Check, CompiledGraph, Effort};
use crate::planner::Plan;
use crate::run::slot::Slot;
use crate::run::step::{NoBodies, Step};

/// All that a segment's steps can learn of a value from before it.
#[derive(PartialEq)]
pub enum Signature {
    Shape(Shape),
    Host(Tensor),
    /// The last field is the order that an array was transposed by.
    Device(DType, Shape, Option<Shape>),
}

impl Signature {
    /// `None` for what no compiled graph can stand for: a key-value cache, or a large value on the host.
    pub fn of(slot: &Slot, shape_only: bool) -> Option<Self> {
        if shape_only {
            return Some(Self::Shape(slot.shape()?.into()));
        }
        let datum = slot.datum()?;
        if let Some(tensor) = datum.on_host() {
            return (tensor.size() <= Tensor::SMALL).then(|| Self::Host(tensor.clone()));
        }
        let array = datum.on_device().filter(|array| !array.is_kv_cache())?;
        Some(Self::Device(array.dtype(), array.shape().into(), array.untransposed().1.cloned()))
    }

    fn fits(&self, slot: &Slot) -> bool {
        match self {
            Self::Host(tensor) => slot.datum().and_then(Datum::on_host) == Some(tensor),
            _ => Self::of(slot, matches!(self, Self::Shape(_))).as_ref() == Some(self),
        }
    }
}

/// Steps that were built one by one, what they were given, and what they cost.
#[derive(Default)]
pub struct SegmentKey {
    pub steps: Range<usize>,
    pub inputs: Vec<(ValueId, Signature)>,
    pub bytes: u64,
    pub kernels: u64,
    pub effort: Effort,
}

impl SegmentKey {
    pub fn fits(&self, slots: &[Slot]) -> bool {
        self.inputs.iter().all(|(value, signature)| signature.fits(&slots[*value]))
    }

    /// The arrays among the inputs, each in the order of its memory.
    fn arguments(&self, slots: &[Slot]) -> Vec<Array> {
        let on_device =
            self.inputs.iter().filter(|(_, signature)| matches!(signature, Signature::Device(..)));
        on_device.filter_map(|&(value, _)| Some(slots[value].array()?.untransposed().0.clone())).collect()
    }

    /// Slots that hold the inputs alone, with `arguments` for their arrays.
    fn slots(&self, count: usize, arguments: &[Array]) -> Result<Vec<Slot>> {
        let mut slots = vec![Slot::Empty; count];
        let mut arguments = arguments.iter();
        for (value, signature) in &self.inputs {
            slots[*value] = match signature {
                Signature::Shape(shape) => Slot::Released(shape.clone()),
                Signature::Host(tensor) => Slot::Live(tensor.clone().into()),
                Signature::Device(_, _, order) => {
                    transposed(arguments.next().context("an argument is missing")?, order.as_ref())?
                }
            };
        }
        Ok(slots)
    }
}

fn transposed(array: &Array, order: Option<&Shape>) -> Result<Slot> {
    let array = match order {
        Some(order) => array.transpose(order)?,
        None => array.clone(),
    };
    Ok(Slot::Live(array.into()))
}

/// What a segment leaves in a slot.
enum Outcome {
    /// The same in every replay: a shape, or something that the host made.
    Fixed(Slot),
    /// An index into the arguments followed by the graph's results, and how to transpose that array.
    Array(usize, Option<Shape>),
}

impl Outcome {
    /// Adds the slot's array to `arrays`, unless it is among them.
    fn of(slot: &Slot, arrays: &mut Vec<Array>) -> Result<Self> {
        let Some(datum) = slot.datum() else { return Ok(Self::Fixed(slot.clone())) };
        let fixed = |datum: Datum| Ok(Self::Fixed(Slot::Live(datum)));
        if let Some(tensor) = datum.on_host() {
            return fixed(tensor.clone().into());
        }
        let array = datum.array()?;
        if array.size() == 0 {
            return fixed(Array::empty(array.dtype(), array.shape())?.into());
        }
        if array.is_on_host() {
            return fixed(array.clone().into());
        }
        let (source, order) = array.untransposed();
        let index = arrays.iter().position(|known| known.is_same(source)).unwrap_or_else(|| {
            arrays.push(source.clone());
            arrays.len() - 1
        });
        Ok(Self::Array(index, order.cloned()))
    }
}

pub struct Segment {
    pub key: SegmentKey,
    graph: CompiledGraph,
    outcomes: Vec<(ValueId, Outcome)>,
    /// The step and the message of each check. Their flags are the graph's last results.
    checks: Vec<(usize, String)>,
}

impl Segment {
    /// `slots` must fit the key.
    pub fn compile(steps: &[Step], plan: &Plan, key: SegmentKey, slots: &[Slot]) -> Result<Self> {
        let mut outcomes = Vec::new();
        let mut checks = Vec::new();
        let graph = CompiledGraph::new(&key.arguments(slots), |mut arrays| {
            let mut slots = key.slots(slots.len(), &arrays)?;
            let mut flags = Vec::new();
            for index in key.steps.clone() {
                let work = steps[index].build(&plan.steps[index], &mut slots, &NoBodies)?.work;
                ensure!(!work.effects.is_unrepeatable, "{} differs from run to run", steps[index].label);
                for &value in &plan.steps[index].release {
                    slots[value].release();
                }
                for Check { failed, message } in work.checks {
                    flags.push(failed);
                    checks.push((index, message));
                }
            }
            let argument_count = arrays.len();
            for value in steps[key.steps.clone()].iter().flat_map(Step::writes) {
                outcomes.push((value, Outcome::of(&slots[value], &mut arrays)?));
            }
            Ok(arrays.drain(argument_count..).chain(flags).collect())
        })?;
        Ok(Self { key, graph, outcomes, checks })
    }

    /// Fills the slots as the steps would, and returns each check with its step.
    pub fn replay(&self, slots: &mut [Slot]) -> Result<Vec<(usize, Check)>> {
        let mut arrays = self.key.arguments(slots);
        arrays.extend(self.graph.replay(&arrays, self.key.kernels, self.key.bytes)?);
        for (value, outcome) in &self.outcomes {
            slots[*value] = match outcome {
                Outcome::Fixed(slot) => slot.clone(),
                Outcome::Array(index, order) => transposed(&arrays[*index], order.as_ref())?,
            };
        }
        let flags = arrays.drain(arrays.len() - self.checks.len()..);
        let check = |(failed, (step, message)): (_, &(_, String))| {
            (*step, Check { failed, message: message.clone() })
        };
        Ok(flags.zip(&self.checks).map(check).collect_vec())
    }
}
