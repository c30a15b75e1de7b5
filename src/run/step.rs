//! One node of a program: gathering its operands and building its results.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Program, Weights, measure};
use crate::bind::{Datum, Entry, Frame, Lowering, Need, Preparation, RunBody, Source};
use crate::ir::{DType, Graph, Node, Shape, Tensor, ValueId, panic_error, shape};
use crate::mlx::Array;
use crate::planner::StepPlan;

/// A value's state during a run.
#[derive(Clone, Default)]
pub(super) enum Slot {
    #[default]
    Empty,
    Live(Datum),
    Released(Shape),
}

impl Slot {
    pub fn datum(&self) -> Option<&Datum> {
        if let Self::Live(datum) = self { Some(datum) } else { None }
    }

    pub fn array(&self) -> Option<&Array> {
        self.datum()?.on_device()
    }

    pub fn shape(&self) -> Option<&[i64]> {
        if let Self::Released(shape) = self { Some(shape) } else { self.datum().map(Datum::shape) }
    }

    /// The size that the value has or had, unless it is on the host alone.
    pub fn device_bytes(&self, dtype: DType) -> u64 {
        let dims = self.shape().filter(|_| self.datum().is_none() || self.array().is_some());
        dims.and_then(|dims| shape::element_count(dims).ok()).map_or(0, |count| (count * dtype.size()) as u64)
    }

    pub fn release(&mut self) {
        if let Self::Live(datum) = self {
            *self = Self::Released(datum.shape().into());
        }
    }
}

/// A [`Source`] with its constants loaded.
pub(super) enum Fetch {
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
    pub fn leaves(&self) -> Vec<&Self> {
        if let Self::Prepared(from, _) = self {
            from.iter().flat_map(Self::leaves).collect()
        } else {
            vec![self]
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

pub(super) struct Step {
    /// Names the node in errors.
    pub label: String,
    /// The node's name and operator, for reports.
    pub node: (String, String),
    pub operands: Vec<Option<(Fetch, Need)>>,
    /// `None` for outputs that nothing uses.
    pub outputs: Vec<Option<(ValueId, DType)>>,
    pub lowering: Lowering,
    pub bodies: Vec<Program>,
}

impl Step {
    pub fn load(
        graph: &Graph,
        node: &Node,
        uses: &[usize],
        mut lowering: Lowering,
        weights: &mut Weights,
    ) -> Result<Self> {
        let mut operands = Vec::new();
        for operand in mem::take(&mut lowering.operands) {
            operands.push(
                operand
                    .map(|(source, need)| anyhow::Ok((Fetch::load(&source, need, weights)?, need)))
                    .transpose()?,
            );
        }
        let bodies = mem::take(&mut lowering.bodies).into_iter();
        let bodies = bodies.map(|bound| Program::load_body(bound, weights)).try_collect()?;
        let output = |value: &Option<ValueId>| {
            value.filter(|&value| uses[value] > 0).and_then(|value| Some((value, graph.values[value].dtype?)))
        };
        Ok(Self {
            label: node.to_string(),
            node: (node.name.clone(), node.op_type.clone()),
            operands,
            outputs: node.outputs.iter().map(output).collect(),
            lowering,
            bodies,
        })
    }

    /// Builds the step and stores its results. Errors and panics come back naming the node.
    pub fn build(&self, plan: &StepPlan, slots: &mut [Slot], bodies: &dyn RunBody) -> Result<()> {
        let build = || {
            let on_host = if plan.on_host { self.on_host(plan, slots, bodies)? } else { None };
            let results = match on_host {
                Some(tensor) => vec![tensor.into()],
                None => (self.lowering.build)(&self.frame(slots, bodies, |need| need)?)?,
            };
            for (index, output) in self.outputs.iter().enumerate() {
                if let &Some((value, dtype)) = output {
                    let result =
                        results.get(index).with_context(|| format!("output {index} was not computed"))?;
                    let typed = if result.dtype() == dtype.carrier() {
                        result.clone()
                    } else {
                        result.array()?.cast(dtype)?.into()
                    };
                    slots[value] = Slot::Live(typed);
                }
            }
            measure::note(self, slots);
            Ok(())
        };
        catch_unwind(AssertUnwindSafe(build))
            .unwrap_or_else(|panic| Err(panic_error(panic)))
            .with_context(|| self.label.clone())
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

    fn on_host(&self, plan: &StepPlan, slots: &[Slot], bodies: &dyn RunBody) -> Result<Option<Tensor>> {
        let is_at_hand = |fetch: &Fetch| {
            let small = |datum: &Datum| datum.on_host().is_some_and(|tensor| tensor.size() <= Tensor::SMALL);
            let spares_read_back = |datum: &Datum| {
                let is_there = datum.on_host().is_some() || datum.on_device().is_some_and(Array::is_on_host);
                let fits =
                    shape::element_count(datum.shape()).is_ok_and(|size| size <= Tensor::WORTH_A_READ_BACK);
                plan.feeds_host && is_there && fits && !datum.dtype().is_float()
            };
            !matches!(fetch, Fetch::Prepared(..))
                && fetch.datum(slots).is_ok_and(|datum| small(&datum) || spares_read_back(&datum))
        };
        if !self.operands.iter().flatten().all(|(fetch, need)| *need != Need::Array || is_at_hand(fetch)) {
            return Ok(None);
        }
        // An operand may be read back here, and a failure of the device shows only once.
        let frame =
            self.frame(slots, bodies, |need| if need == Need::Array { Need::Tensor } else { need })?;
        Ok(self.lowering.host.as_ref().and_then(|host| host(&frame)))
    }
}
