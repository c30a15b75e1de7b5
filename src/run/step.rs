//! One node of a program: gathering its operands and building its results.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use super::slot::Slot;
use super::weights::Weights;
use crate::bind::{BoundBody, Datum, Entry, Frame, Lowering, Need, Preparation, RunBody, Source};
use crate::ir::{DType, Graph, Node, Tensor, ValueId, panic_error};
use crate::mlx::{self, Work};
use crate::planner::{SizeClass, StepPlan};

/// A [`Source`] with its constants loaded.
pub enum Fetch {
    Value(ValueId),
    Constant(Datum),
    Prepared(Vec<Fetch>, Preparation),
}

impl Fetch {
    pub fn load(source: &Source, need: Need, weights: &mut Weights) -> Result<Self> {
        Ok(match source {
            Source::Value(value) => Self::Value(*value),
            Source::Constant(constant) if !matches!(need, Need::Array | Need::Datum) => {
                Self::Constant(constant.load()?.into())
            }
            _ => match (weights.get(source)?, source) {
                (None, Source::Prepared { from, make, .. }) => Self::Prepared(
                    from.iter().map(|source| Self::load(source, need, weights)).try_collect()?,
                    make.clone(),
                ),
                (datum, _) => Self::Constant(datum.context("the operand is not constant")?),
            },
        })
    }

    /// The values and constants that it is made of.
    pub fn leaves(&self) -> SmallVec<[&Self; 2]> {
        if let Self::Prepared(from, _) = self {
            from.iter().flat_map(Self::leaves).collect()
        } else {
            smallvec![self]
        }
    }

    pub fn datum(&self, slots: &[Slot]) -> Result<Datum> {
        match self {
            Self::Value(value) => slots[*value].datum().cloned().context("an operand was never computed"),
            Self::Constant(datum) => Ok(datum.clone()),
            Self::Prepared(from, make) => {
                let arrays: Vec<_> =
                    from.iter().map(|fetch| fetch.datum(slots)?.array().cloned()).try_collect()?;
                Ok(make(&arrays)?.into())
            }
        }
    }

    fn entry(&self, need: Need, slots: &[Slot]) -> Result<Entry> {
        if let (Self::Value(value), Need::Shape) = (self, need)
            && let Slot::Released(shape) = &slots[*value]
        {
            return Ok(Entry::Shape(shape.clone()));
        }
        let datum = self.datum(slots)?;
        Ok(match need {
            Need::Array => Entry::Array(datum.array()?.clone()),
            Need::Ints => Entry::Ints(datum.tensor()?.ints()),
            Need::Floats => Entry::Floats(datum.tensor()?.floats()),
            Need::Shape => Entry::Shape(datum.shape().into()),
            Need::Tensor => datum.tensor().map(drop).map(|()| Entry::Datum(datum))?,
            Need::Datum => Entry::Datum(datum),
        })
    }
}

/// A node as reports name it.
#[derive(Clone, PartialEq)]
pub struct NodeName {
    pub name: String,
    pub op_type: String,
}

impl From<&Node> for NodeName {
    fn from(node: &Node) -> Self {
        Self { name: node.name.clone(), op_type: node.op_type.clone() }
    }
}

pub struct Step {
    /// Names the node in errors.
    pub label: String,
    pub node: NodeName,
    pub operands: Vec<Option<(Fetch, Need)>>,
    /// An output that nothing uses is `None`.
    pub outputs: Vec<Option<(ValueId, DType)>>,
    pub lowering: Lowering,
    pub has_bodies: bool,
}

/// What building a step did.
pub struct StepReport {
    pub work: Work,
    pub ran_on_host: bool,
}

/// Stands for the bodies in passes that only build.
pub struct NoBodies;

impl RunBody for NoBodies {
    fn run_body(&self, _: usize, _: Vec<Datum>) -> Result<Vec<Datum>> {
        bail!("a body cannot run here")
    }
}

/// Copies the results that are one of `views`, as that of a join with an empty past is.
fn detach_handed_on(results: &mut [Datum], views: &[ValueId], slots: &[Slot]) -> Result<()> {
    for view in views.iter().filter_map(|&view| slots[view].array()) {
        for result in results.iter_mut() {
            if result.on_device().is_some_and(|array| array.is_same(view)) {
                *result = view.detached()?.into();
            }
        }
    }
    Ok(())
}

impl Step {
    /// Also returns the node's bodies, which are programs of their own.
    pub fn load(
        graph: &Graph,
        node: &Node,
        uses: &[usize],
        mut lowering: Lowering,
        weights: &mut Weights,
    ) -> Result<(Self, Vec<BoundBody>)> {
        let mut operands = Vec::new();
        for operand in mem::take(&mut lowering.operands) {
            operands.push(match operand {
                Some((source, need)) => Some((Fetch::load(&source, need, weights)?, need)),
                None => None,
            });
        }
        let bodies = mem::take(&mut lowering.bodies);
        let output = |value: &Option<ValueId>| match *value {
            Some(value) if uses[value] > 0 => Some((value, graph.values[value].element_dtype()?)),
            _ => None,
        };
        let step = Self {
            label: node.to_string(),
            node: node.into(),
            operands,
            outputs: node.outputs.iter().map(output).collect(),
            lowering,
            has_bodies: !bodies.is_empty(),
        };
        Ok((step, bodies))
    }

    pub fn writes(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().map(|&(value, _)| value)
    }

    /// Builds the step and stores its results. Errors and panics come back naming the node.
    pub fn build(&self, plan: &StepPlan, slots: &mut [Slot], bodies: &dyn RunBody) -> Result<StepReport> {
        let build = || {
            let on_host = self.on_host(plan, slots, bodies)?;
            let ran_on_host = on_host.is_some();
            let mut results = match on_host {
                Some(tensor) => vec![tensor.into()],
                None => (self.lowering.build)(&self.frame(slots, bodies, |need| need)?)?,
            };
            detach_handed_on(&mut results, &plan.view_operands, slots)?;
            self.store(&results, slots)?;
            Ok(ran_on_host)
        };
        let (outcome, work) = mlx::recording(|| catch_unwind(AssertUnwindSafe(build)));
        let ran_on_host =
            outcome.unwrap_or_else(|panic| Err(panic_error(panic))).with_context(|| self.label.clone())?;
        Ok(StepReport { work, ran_on_host })
    }

    fn store(&self, results: &[Datum], slots: &mut [Slot]) -> Result<()> {
        for (index, output) in self.outputs.iter().enumerate() {
            let &Some((value, dtype)) = output else { continue };
            let result = results.get(index).with_context(|| format!("output {index} was not computed"))?;
            let is_typed = result.dtype().is_none_or(|own| own == dtype.carrier());
            slots[value] =
                Slot::Live(if is_typed { result.clone() } else { result.array()?.cast(dtype)?.into() });
        }
        Ok(())
    }

    fn frame<'a>(
        &self,
        slots: &[Slot],
        bodies: &'a dyn RunBody,
        form: impl Fn(Need) -> Need,
    ) -> Result<Frame<'a>> {
        let entry = |operand: &Option<(Fetch, Need)>| {
            operand.as_ref().map_or(Ok(Entry::Absent), |(fetch, need)| fetch.entry(form(*need), slots))
        };
        // Collecting would grow the vector to a size that is slow to allocate.
        let mut entries = Vec::with_capacity(self.operands.len());
        for operand in &self.operands {
            entries.push(entry(operand)?);
        }
        Ok(Frame { entries, bodies })
    }

    /// The result, if the plan puts the step on the host and the sizes that it left open allow that.
    fn on_host(&self, plan: &StepPlan, slots: &[Slot], bodies: &dyn RunBody) -> Result<Option<Tensor>> {
        if !plan.on_host {
            return Ok(None);
        }
        for (fetch, _) in self.operands.iter().flatten().filter(|(_, need)| *need == Need::Array) {
            if matches!(fetch, Fetch::Prepared(..)) {
                return Ok(None);
            }
            let datum = fetch.datum(slots)?;
            let Some(dtype) = datum.dtype() else { return Ok(None) };
            // An array that merely lies in the host's memory is taken only to spare a read-back.
            let is_there =
                datum.on_host().is_some() || plan.feeds_host && !dtype.is_float() && datum.is_at_hand();
            if !is_there || !plan.host_takes(SizeClass::of(dtype, datum.shape())) {
                return Ok(None);
            }
        }
        // An operand may be read back here, and a failure of the device shows only once.
        let frame =
            self.frame(slots, bodies, |need| if need == Need::Array { Need::Tensor } else { need })?;
        Ok(self.lowering.host.as_ref().and_then(|host| host(&frame)))
    }
}
