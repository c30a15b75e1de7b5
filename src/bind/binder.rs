//! What an operator's function sees of its node: attributes, element types, opset and constants.
//!
//! Asking for an operand declares it to the planner. Whatever the function leaves unread refuses the
//! node, so that a newer opset cannot be misread in silence.

use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::attribute::FromAttribute;
use super::lowering::Results;
use super::on_cpu::on_cpu;
use super::types::{self, Types};
use super::{BodyOperand, Bound, BoundBody, Datum, Frame, Lowering, Need, Operand, Source};
use crate::ir::{Attribute, Constant, DType, Graph, Node, Shape, Tensor, Value, ValueId};
use crate::mlx::{Array, Device};

pub type Bind = fn(&mut Binder) -> Bound;

/// What binding needs to know of the session.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// The operator table.
    pub find: fn(&Node) -> Result<Bind>,
    pub device: Device,
    /// Operator types and node names to refuse.
    pub exclude: &'a [String],
}

pub struct Binder<'a> {
    rules: &'a Rules<'a>,
    graph: &'a Graph,
    node: &'a Node,
    uses: &'a [usize],
    operands: Vec<Option<(Source, Need)>>,
    bodies: Vec<BoundBody>,
    read_inputs: Vec<bool>,
    read_attributes: Vec<bool>,
    /// How many outputs the function knows of.
    known_outputs: usize,
}

impl<'a> Binder<'a> {
    fn new(rules: &'a Rules, graph: &'a Graph, node: &'a Node, uses: &'a [usize]) -> Self {
        Self {
            rules,
            graph,
            node,
            uses,
            operands: Vec::new(),
            bodies: Vec::new(),
            read_inputs: vec![false; node.inputs.len()],
            read_attributes: vec![false; node.attributes.len()],
            known_outputs: 1,
        }
    }

    fn finish(self, lowering: Lowering) -> Bound {
        if let Some(index) =
            (0..self.node.inputs.len()).find(|&index| self.has(index) && !self.read_inputs[index])
        {
            bail!("input {index} is not supported");
        }
        if let Some(index) = self.read_attributes.iter().position(|read| !read) {
            bail!("attribute {:?} is not supported", self.node.attributes[index].0);
        }
        for index in (0..self.node.outputs.len()).filter(|&index| self.is_consumed(index)) {
            ensure!(index < self.known_outputs, "output {index} is not supported");
            self.holds_on_device(&self.graph.values[self.node.outputs[index].expect("it is consumed")])?;
        }
        Ok(Lowering { operands: self.operands, bodies: self.bodies, ..lowering })
    }

    /// The opset in which this definition of the operator appeared.
    pub fn version(&self) -> u32 {
        self.node.version
    }

    pub fn device(&self) -> Device {
        self.rules.device
    }

    // Attributes

    fn raw_attr(&mut self, name: &str) -> Option<&'a Attribute> {
        let index = self.node.attributes.iter().position(|(key, _)| key == name)?;
        self.read_attributes[index] = true;
        Some(&self.node.attributes[index].1)
    }

    pub fn optional_attr<T: FromAttribute>(&mut self, name: &str) -> Result<Option<T>> {
        let read = |attribute| {
            T::from_attribute(attribute)
                .with_context(|| format!("attribute {name:?} has an unsupported value"))
        };
        self.raw_attr(name).map(read).transpose()
    }

    pub fn attr<T: FromAttribute>(&mut self, name: &str) -> Result<T> {
        self.optional_attr(name)?.with_context(|| format!("attribute {name:?} is missing"))
    }

    pub fn attr_or<T: FromAttribute>(&mut self, name: &str, default: T) -> Result<T> {
        Ok(self.optional_attr(name)?.unwrap_or(default))
    }

    /// A string attribute as one of `choices`, of which the first is the default.
    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.attr_or(name, choices[0].0.to_owned())?;
        let chosen = choices.iter().find(|(label, _)| *label == given);
        Ok(chosen.with_context(|| format!("{name} = {given:?} is not supported"))?.1)
    }

    /// Accepts an attribute that cannot change the result.
    pub fn ignore_attr(&mut self, name: &str) {
        self.raw_attr(name);
    }

    // Facts about inputs and outputs

    pub fn input_count(&self) -> usize {
        self.node.inputs.len()
    }

    pub fn has(&self, index: usize) -> bool {
        self.given(index).is_some()
    }

    fn given(&self, index: usize) -> Option<ValueId> {
        self.node.inputs.get(index).copied().flatten()
    }

    fn input(&self, index: usize) -> Result<ValueId> {
        self.given(index).with_context(|| format!("input {index} is missing"))
    }

    pub fn dtype(&self, index: usize) -> Result<DType> {
        let value = &self.graph.values[self.input(index)?];
        value.dtype.with_context(|| format!("input {:?} is not known to be a numeric tensor", value.name))
    }

    pub fn output_dtype(&self, index: usize) -> Result<DType> {
        let value = self
            .node
            .outputs
            .get(index)
            .copied()
            .flatten()
            .with_context(|| format!("output {index} is missing"))?;
        let value = &self.graph.values[value];
        value.dtype.with_context(|| format!("output {:?} is not known to be a numeric tensor", value.name))
    }

    /// The input, if it is a constant. Looking does not count as reading it.
    pub fn constant(&self, index: usize) -> Option<&'a Arc<Constant>> {
        self.graph.values[self.given(index)?].constant.as_ref()
    }

    /// Whether every node that reads the input is of this node's type, and so would prepare it alike.
    pub fn is_read_only_like_this(&self, index: usize) -> bool {
        let Some(value) = self.given(index) else { return true };
        let mut readers = self.graph.nodes.iter().filter(|node| node.reads().contains(&value));
        self.uses[value] <= 1 || readers.all(|reader| reader.op_type == self.node.op_type)
    }

    /// For an input that cannot change the result, or that [`Self::constant`] has told all about.
    pub fn ignore_input(&mut self, index: usize) {
        if let Some(read) = self.read_inputs.get_mut(index) {
            *read = true;
        }
    }

    fn is_consumed(&self, index: usize) -> bool {
        self.node.outputs.get(index).copied().flatten().is_some_and(|value| self.uses[value] > 0)
    }

    /// Whether anything uses the output. Asking promises that the closure can return it.
    pub fn wants_output(&mut self, index: usize) -> bool {
        self.known_outputs = self.known_outputs.max(index + 1);
        self.is_consumed(index)
    }

    /// How many outputs the node has. Asking promises that the closure returns them all.
    pub fn output_count(&mut self) -> usize {
        self.known_outputs = self.node.outputs.len();
        self.known_outputs
    }

    // Operands

    fn on_device(&self, dtype: DType) -> Result<()> {
        ensure!(self.rules.device.supports(dtype), "{dtype} is not supported on the GPU");
        Ok(())
    }

    /// Accepts a tensor, or a container of tensors, that the device can hold.
    fn holds_on_device(&self, value: &Value) -> Result<()> {
        let dtype = value.element_dtype();
        self.on_device(
            dtype.with_context(|| format!("{:?} is not known to hold numeric tensors", value.name))?,
        )
    }

    fn declare_any<T>(&mut self, index: usize, need: Need) -> Result<Operand<T>> {
        let value = self.input(index)?;
        self.holds_on_device(&self.graph.values[value])?;
        self.read_inputs[index] = true;
        Ok(self.declare_value(value, need))
    }

    fn declare<T>(&mut self, source: Source, need: Need) -> Operand<T> {
        self.operands.push(Some((source, need)));
        Operand::new(self.operands.len() - 1)
    }

    fn declare_value<T>(&mut self, value: ValueId, need: Need) -> Operand<T> {
        self.declare(
            self.graph.values[value].constant.clone().map_or(Source::Value(value), Source::Constant),
            need,
        )
    }

    fn declare_input<T>(&mut self, index: usize, types: Types, need: Need) -> Result<Operand<T>> {
        let dtype = self.dtype(index)?;
        ensure!(types(dtype), "{dtype} is not supported for input {index}");
        // A constant that only the host reads never reaches the device.
        if self.constant(index).is_none() || matches!(need, Need::Array | Need::Datum) {
            self.on_device(dtype)?;
        }
        self.read_inputs[index] = true;
        Ok(self.declare_value(self.input(index)?, need))
    }

    pub fn tensor(&mut self, index: usize, types: Types) -> Result<Operand<Array>> {
        self.declare_input(index, types, Need::Array)
    }

    /// Calls `bind` with `index` if the node has that input.
    pub fn optional<T>(
        &mut self,
        index: usize,
        bind: impl FnOnce(&mut Self, usize) -> Result<T>,
    ) -> Result<Option<T>> {
        if !self.has(index) {
            return Ok(None);
        }
        bind(self, index).map(Some)
    }

    pub fn optional_tensor(&mut self, index: usize, types: Types) -> Result<Option<Operand<Array>>> {
        self.optional(index, |node, index| node.tensor(index, types))
    }

    /// Every input, as tensors.
    pub fn tensors(&mut self, types: Types) -> Result<Vec<Operand<Array>>> {
        ensure!(self.input_count() > 0, "it has no inputs");
        (0..self.input_count()).map(|index| self.tensor(index, types)).collect()
    }

    /// An input's elements, read on the host.
    pub fn ints(&mut self, index: usize) -> Result<Operand<Vec<i64>>> {
        self.declare_input(index, |dtype| dtype.is_int() || dtype == DType::Bool, Need::Ints)
    }

    pub fn optional_ints(&mut self, index: usize) -> Result<Option<Operand<Vec<i64>>>> {
        self.optional(index, Self::ints)
    }

    /// Integers that older opsets give as an attribute and newer ones as an input.
    pub fn ints_or_attr(&mut self, index: usize, name: &str) -> Result<Option<Operand<Vec<i64>>>> {
        let Some(ints) = self.optional_attr::<Vec<i64>>(name)? else { return self.optional_ints(index) };
        Ok(Some(
            self.declare(Source::Constant(Arc::new(Tensor::vector(DType::I64, ints).into())), Need::Ints),
        ))
    }

    /// An input's elements, read on the host.
    pub fn floats(&mut self, index: usize) -> Result<Operand<Vec<f64>>> {
        self.declare_input(index, types::NUMERIC, Need::Floats)
    }

    /// An input with its shape and type, read on the host.
    pub fn host_tensor(&mut self, index: usize, types: Types) -> Result<Operand<Tensor>> {
        self.declare_input(index, types, Need::Tensor)
    }

    /// An input's shape alone, which does not keep its bytes alive.
    pub fn shape(&mut self, index: usize) -> Result<Operand<Shape>> {
        self.declare_input(index, types::ANY, Need::Shape)
    }

    /// The [`Datum::shape`] of an input that may be a sequence or an optional.
    pub fn outline(&mut self, index: usize) -> Result<Operand<Shape>> {
        self.declare_any(index, Need::Shape)
    }

    /// An input left where it is, which may be a sequence or an optional.
    pub fn datum(&mut self, index: usize) -> Result<Operand<Datum>> {
        self.declare_any(index, Need::Datum)
    }

    /// A tensor made at bind time, which is loaded once like a weight.
    pub fn literal(&mut self, tensor: Tensor) -> Result<Operand<Array>> {
        self.on_device(tensor.dtype())?;
        Ok(self.declare(Source::Constant(Arc::new(tensor.into())), Need::Array))
    }

    /// A constant input's bytes as ONNX stores them, in a uint8 vector: narrow types stay packed.
    pub fn packed(&mut self, index: usize) -> Result<Operand<Array>> {
        let constant = self.constant(index).with_context(|| format!("input {index} is not a constant"))?;
        self.read_inputs[index] = true;
        Ok(self.declare(Source::Packed(constant.clone()), Need::Array))
    }

    /// Replaces an operand with `make` of it: once at load for a constant, otherwise in each run.
    /// Nodes that prepare the same constant under the same `key` share the result, so the key must
    /// cover all that `make` captures.
    pub fn prepared(
        &mut self,
        operand: Operand<Array>,
        key: impl Into<String>,
        make: impl Fn(&Array) -> Result<Array> + 'static,
    ) -> Operand<Array> {
        self.prepared_from(&[operand], key, move |arrays| make(&arrays[0]))
    }

    /// [`Self::prepared`] for several operands. To keep one of them as well, ask for it again.
    pub fn prepared_from(
        &mut self,
        operands: &[Operand<Array>],
        key: impl Into<String>,
        make: impl Fn(&[Array]) -> Result<Array> + 'static,
    ) -> Operand<Array> {
        let take = |operand: &Operand<Array>| {
            mem::take(&mut self.operands[operand.index()]).expect("prepared twice").0
        };
        let from = operands.iter().map(take).collect();
        self.declare(Source::Prepared { from, key: key.into(), make: Rc::new(make) }, Need::Array)
    }

    /// Binds a graph attribute. Any refusal in it refuses this node.
    pub fn body(&mut self, name: &str) -> Result<(BodyOperand, &'a Graph)> {
        let Some(Attribute::Body(body)) = self.raw_attr(name) else { bail!("graph {name:?} is missing") };
        for &value in body.graph.inputs.iter().chain(&body.graph.outputs) {
            self.holds_on_device(&body.graph.values[value])?;
        }
        let lowerings = self.rules.bind(&body.graph).with_context(|| format!("in {name}"))?;
        self.bodies.push(BoundBody { body: body.clone(), lowerings });
        let captures = body.captures.iter().map(|&value| self.declare_value(value, Need::Datum)).collect();
        Ok((BodyOperand { index: self.bodies.len() - 1, captures }, &body.graph))
    }

    // Lowerings

    /// Ends the binding with a closure that must handle every valid shape. Results are cast to the
    /// outputs' types.
    pub fn computes<R: Results>(&mut self, build: impl Fn(&Frame) -> Result<R> + 'static) -> Bound {
        Ok(Lowering::new(build))
    }

    /// [`Self::computes`] for results that share the bytes of `source`.
    pub fn views<T, R: Results>(
        &mut self,
        source: Operand<T>,
        build: impl Fn(&Frame) -> Result<R> + 'static,
    ) -> Bound {
        Ok(Lowering { view_of: Some(source.index()), ..Lowering::new(build) })
    }
}

impl Rules<'_> {
    /// `uses` counts how often each value is consumed.
    pub fn bind_node(&self, graph: &Graph, node: &Node, uses: &[usize]) -> Bound {
        let excluded = self.exclude.iter().any(|name| *name == node.op_type || *name == node.name);
        ensure!(!excluded, "the exclude option names it");
        let bind = (self.find)(node)?;
        let bind_for = |device| {
            let rules = Self { device, ..*self };
            let mut binder = Binder::new(&rules, graph, node, uses);
            let lowering = bind(&mut binder)?;
            binder.finish(lowering)
        };
        if !node.is_for_the_host {
            return bind_for(self.device);
        }
        let dtypes = node.outputs.iter().map(|output| graph.values[(*output)?].dtype).collect();
        on_cpu(bind_for(Device::host())?, dtypes).or_else(|_| bind_for(self.device))
    }

    pub fn bind_each(&self, graph: &Graph) -> impl Iterator<Item = Bound> {
        let uses = graph.use_counts();
        graph.nodes.iter().map(move |node| self.bind_node(graph, node, &uses))
    }

    /// One lowering for each node, or the first refusal.
    pub fn bind(&self, graph: &Graph) -> Result<Vec<Lowering>> {
        self.bind_each(graph)
            .zip(&graph.nodes)
            .map(|(bound, node)| bound.with_context(|| node.to_string()))
            .collect()
    }
}
