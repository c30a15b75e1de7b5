//! A graph made ready to run: its steps, its loaded weights and its plan.

use std::cell::RefCell;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Weights;
use super::segments::cache::Known;
use super::step::{Fetch, Step};
use crate::bind::{BoundBody, Lowering, Need, Source};
use crate::ir::{DType, Graph, Node, ValueId};
use crate::planner::{self, Access, Dataflow, Plan};

pub struct Program {
    pub(super) steps: Vec<Step>,
    pub(super) outputs: Vec<(Fetch, DType)>,
    pub(super) flow: Dataflow,
    pub(super) plan: Plan,
    /// The compile cache, with an entry for each step.
    pub(super) compiled: Option<Vec<RefCell<Known>>>,
}

impl Program {
    /// `lowerings` has one entry for each of the graph's nodes.
    pub fn load(graph: &Graph, lowerings: Vec<Lowering>, weights: &mut Weights) -> Result<Self> {
        Self::new(graph, lowerings, weights, &[])
    }

    /// A body may be given host values, such as a loop's counter.
    pub(super) fn load_body(bound: BoundBody, weights: &mut Weights) -> Result<Self> {
        Self::new(&bound.body.graph, bound.lowerings, weights, &bound.body.graph.inputs)
    }

    fn new(
        graph: &Graph,
        lowerings: Vec<Lowering>,
        weights: &mut Weights,
        host_inputs: &[ValueId],
    ) -> Result<Self> {
        let uses = graph.use_counts();
        let load_step = |(node, lowering): (&Node, _)| {
            Step::load(graph, node, &uses, lowering, weights).with_context(|| node.to_string())
        };
        let steps: Vec<_> = graph.nodes.iter().zip(lowerings).map(load_step).try_collect()?;
        let load_output = |&output: &usize| {
            let value = &graph.values[output];
            let source = value.constant.clone().map_or(Source::Value(output), Source::Constant);
            let dtype =
                value.dtype.with_context(|| format!("output {:?} is not a numeric tensor", value.name))?;
            anyhow::Ok((Fetch::load(&source, Need::Datum, weights)?, dtype))
        };
        let outputs = graph.outputs.iter().map(load_output).try_collect()?;
        let order = planner::order(&dataflow(graph, &steps));
        let mut unordered = steps.into_iter().map(Some).collect_vec();
        let steps = order.into_iter().filter_map(|index| unordered[index].take()).collect_vec();
        let mut flow = dataflow(graph, &steps);
        flow.starts_on_host.extend(host_inputs);
        Ok(Self { plan: Plan::new(&flow), steps, outputs, flow, compiled: None })
    }

    /// Has the segments that repeat traced and replayed, in bodies too.
    pub fn enable_compiling(&mut self) {
        self.compiled = Some(self.steps.iter().map(|_| RefCell::default()).collect());
        self.steps.iter_mut().flat_map(|step| &mut step.bodies).for_each(Self::enable_compiling);
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn flow(&self) -> &Dataflow {
        &self.flow
    }

    /// The name and operator of a step's node.
    pub fn node(&self, step: usize) -> (&str, &str) {
        let (name, op_type) = &self.steps[step].node;
        (name, op_type)
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Self> {
        self.steps.iter().flat_map(|step| &step.bodies)
    }

    /// Names the node that makes an output, for errors.
    pub(super) fn maker_of(&self, output: usize) -> String {
        let maker = self.flow.steps.iter().position(|step| step.writes.contains(&self.flow.outputs[output]));
        maker.map_or_else(|| format!("output {output}"), |index| self.steps[index].label.clone())
    }
}

fn dataflow(graph: &Graph, steps: &[Step]) -> Dataflow {
    // Constants have no lifetimes, so one value stands for those on the host and one for the rest.
    let (host_constant, device_constant) = (graph.values.len(), graph.values.len() + 1);
    let mut flow = Dataflow {
        value_count: graph.values.len() + 2,
        inputs: graph.inputs.clone(),
        outputs: graph.outputs.clone(),
        starts_on_host: vec![host_constant],
        ..Dataflow::default()
    };
    let value_of = |fetch: &Fetch| match fetch {
        Fetch::Value(value) => *value,
        Fetch::Constant(datum) if datum.on_host().is_some() => host_constant,
        _ => device_constant,
    };
    for step in steps {
        let mut reads = Vec::new();
        for (fetch, need) in step.operands.iter().flatten() {
            let access = match need {
                Need::Array | Need::Datum => Access::Data,
                Need::Ints | Need::Floats | Need::Tensor => Access::Host,
                Need::Shape => Access::Shape,
            };
            reads.extend(fetch.leaves().into_iter().map(|leaf| (value_of(leaf), access)));
        }
        let operand = |index: usize| {
            step.operands[index].as_ref().map_or(device_constant, |(fetch, _)| value_of(fetch))
        };
        let writes = step.outputs.iter().flatten().map(|&(value, _)| value).collect_vec();
        if let Some(source) = step.lowering.view_of.map(operand) {
            writes.iter().for_each(|&view| flow.views.insert(view, source));
        }
        let update =
            |&(index, output): &(usize, usize)| Some((operand(index), (*step.outputs.get(output)?)?.0));
        let updates = step.lowering.updates.iter().filter_map(update).collect();
        flow.steps.push(planner::Step { reads, writes, host_capable: step.lowering.host.is_some(), updates });
    }
    flow
}
