//! A graph made ready to run: its steps, its loaded weights and its plan.

use std::collections::HashMap;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::io::plan::IoPlan;
use super::segments::cache::SegmentCache;
use super::step::{Fetch, NodeName, Step};
use super::weights::Weights;
use crate::bind::{BoundBody, Lowering, Need, Source};
use crate::ir::{DType, Graph, Node, Value, ValueId};
use crate::planner::{self, Access, Dataflow, Plan, SizeClass};

pub struct Program {
    pub(super) steps: Vec<Step>,
    /// For each step, its branches or its loop body.
    pub(super) bodies: Vec<Vec<Program>>,
    pub(super) outputs: Vec<(Fetch, DType)>,
    pub(super) flow: Dataflow,
    pub(super) plan: Plan,
    pub(super) io: IoPlan,
    /// The host can compute every step, given small inputs.
    pub(super) is_all_for_the_host: bool,
    /// It is `None` unless the program is to be compiled.
    pub(super) segments: Option<SegmentCache>,
}

impl Program {
    /// `lowerings` has one entry for each of the graph's nodes.
    pub fn load(graph: &Graph, lowerings: Vec<Lowering>, weights: &mut Weights) -> Result<Self> {
        Self::new(graph, lowerings, weights, &[])
    }

    /// A body may be given host values, such as a loop's counter.
    fn load_body(bound: BoundBody, weights: &mut Weights) -> Result<Self> {
        Self::new(&bound.body.graph, bound.lowerings, weights, &bound.body.graph.inputs)
    }

    fn new(
        graph: &Graph,
        lowerings: Vec<Lowering>,
        weights: &mut Weights,
        host_inputs: &[ValueId],
    ) -> Result<Self> {
        let uses = graph.use_counts();
        let mut load_step = |node: &Node, lowering| {
            let (step, bodies) = Step::load(graph, node, &uses, lowering, weights)?;
            let bodies: Vec<_> =
                bodies.into_iter().map(|body| Self::load_body(body, weights)).try_collect()?;
            anyhow::Ok((step, bodies))
        };
        let mut unordered = Vec::new();
        for (node, lowering) in graph.nodes.iter().zip(lowerings) {
            unordered.push(Some(load_step(node, lowering).with_context(|| node.to_string())?));
        }
        let load_output = |&output: &usize| {
            let value = &graph.values[output];
            let source = value.constant.clone().map_or(Source::Value(output), Source::Constant);
            let dtype = value
                .element_dtype()
                .with_context(|| format!("output {:?} does not hold numeric tensors", value.name))?;
            anyhow::Ok((Fetch::load(&source, Need::Datum, weights)?, dtype))
        };
        let outputs = graph.outputs.iter().map(load_output).try_collect()?;
        let order = planner::order(&dataflow(graph, unordered.iter().flatten().map(|(step, _)| step)));
        let (steps, bodies): (Vec<_>, Vec<_>) =
            order.into_iter().filter_map(|index| unordered[index].take()).unzip();
        let mut flow = dataflow(graph, &steps);
        flow.starts_on_host.extend(host_inputs);
        let plan = Plan::new(&flow);
        let is_all_for_the_host = plan.steps.iter().all(|step| step.on_host);
        Ok(Self {
            io: IoPlan::new(graph, &flow, &plan),
            plan,
            steps,
            bodies,
            outputs,
            flow,
            is_all_for_the_host,
            segments: None,
        })
    }

    /// Has the segments that repeat compiled and replayed, in bodies too.
    pub fn enable_compiling(&mut self) {
        self.segments = Some(SegmentCache::new(self.steps.len()));
        self.bodies.iter_mut().flatten().for_each(Self::enable_compiling);
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn flow(&self) -> &Dataflow {
        &self.flow
    }

    pub fn node(&self, step: usize) -> &NodeName {
        &self.steps[step].node
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Self> {
        self.bodies.iter().flatten()
    }

    pub fn step_that_writes(&self, value: ValueId) -> Option<usize> {
        self.flow.steps.iter().position(|step| step.writes.contains(&value))
    }

    /// Names the node that makes an output, for errors.
    pub(super) fn maker_of(&self, output: usize) -> String {
        match self.step_that_writes(self.flow.outputs[output]) {
            Some(index) => self.steps[index].label.clone(),
            None => format!("output {output}"),
        }
    }
}

/// `None` unless the graph states every dimension.
fn declared_size(value: &Value) -> Option<SizeClass> {
    let dims = value.declared_shape.as_ref()?;
    if dims.iter().any(|&dim| dim < 0) {
        return None;
    }
    Some(SizeClass::of(value.dtype?, dims))
}

fn dataflow<'a>(graph: &Graph, steps: impl IntoIterator<Item = &'a Step>) -> Dataflow {
    // Constants have no lifetimes, so one value stands for those on the host and one for the rest.
    let host_constant = graph.values.len();
    let device_constant = graph.values.len() + 1;
    let mut flow = Dataflow {
        value_count: graph.values.len() + 2,
        inputs: graph.inputs.clone(),
        outputs: graph.outputs.clone(),
        declared_sizes: graph.values.iter().map(declared_size).collect(),
        starts_on_host: vec![host_constant],
        ..Dataflow::default()
    };
    let value_of = |fetch: &Fetch| match fetch {
        Fetch::Value(value) => *value,
        Fetch::Constant(datum) if datum.on_host().is_some() => host_constant,
        _ => device_constant,
    };
    // What each container, or view of one, keeps alive. Whatever uses it uses those too.
    let mut held: HashMap<ValueId, Vec<ValueId>> = HashMap::new();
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
        let used =
            reads.iter().filter(|(_, access)| *access == Access::Data).map(|&(value, _)| value).collect_vec();
        let elements = used.iter().filter_map(|value| held.get(value)).flatten().copied().collect_vec();
        reads.extend(elements.iter().map(|&element| (element, Access::Data)));
        let operand = |index: usize| {
            step.operands[index].as_ref().map_or(device_constant, |(fetch, _)| value_of(fetch))
        };
        let writes = step.writes().collect_vec();
        if let Some(source) = step.lowering.view_of.map(operand) {
            writes.iter().for_each(|&view| flow.views.insert(view, source));
        }
        if step.lowering.holds_operands {
            let all = used.into_iter().chain(elements).unique().collect_vec();
            held.extend(step.writes().map(|container| (container, all.clone())));
        } else if step.lowering.view_of.is_some() && !elements.is_empty() {
            held.extend(step.writes().map(|view| (view, elements.clone())));
        }
        let update =
            |&(index, output): &(usize, usize)| Some((operand(index), (*step.outputs.get(output)?)?.0));
        let updates = step.lowering.updates.iter().filter_map(update).collect();
        flow.steps.push(planner::Step { reads, writes, host_capable: step.lowering.host.is_some(), updates });
    }
    flow
}
