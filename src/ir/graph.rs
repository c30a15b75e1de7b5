//! Nodes and the values between them. Shapes come with each run.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;

use super::{Constant, DType, Shape, Size, Tensor};

/// An index into [`Graph::values`].
pub type ValueId = usize;

#[derive(Clone, Default)]
pub struct Graph {
    pub values: Vec<Value>,
    /// Producers come before their consumers.
    pub nodes: Vec<Node>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

#[derive(Clone, Default)]
pub struct Value {
    pub name: String,
    /// `None` unless the value is known to be a numeric or boolean tensor.
    pub dtype: Option<DType>,
    /// For a sequence or an optional of numeric tensors, their type.
    pub contains: Option<DType>,
    pub constant: Option<Arc<Constant>>,
    /// What the model says, with -1 for symbolic sizes. It is often absent or wrong, so it serves
    /// only where ONNX defines a result by it.
    pub declared_shape: Option<Shape>,
}

#[derive(Clone, Default)]
pub struct Node {
    pub name: String,
    /// Empty for `ai.onnx`.
    pub domain: String,
    pub op_type: String,
    /// The opset in which this definition of the operator appeared.
    pub version: u32,
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub attributes: Vec<(String, Attribute)>,
    /// The host computes it with MLX's CPU kernels, because the device lacks a type.
    pub is_for_the_host: bool,
}

#[derive(Clone)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    Tensor(Tensor),
    Body(Arc<Body>),
    /// Only rewrites make these. Their tensors are numbered as the node's inputs are.
    Sizes(Vec<Size>),
    /// A kind that no operator here reads, such as a sparse or string tensor.
    Other,
}

/// A branch or loop body. Its graph's inputs end with one for each captured value.
#[derive(Clone)]
pub struct Body {
    pub graph: Graph,
    /// Values of the enclosing graph. Constants are not among them: both graphs hold those.
    pub captures: Vec<ValueId>,
}

impl Value {
    /// The type of a tensor's elements, or of those of a container's tensors.
    pub fn element_dtype(&self) -> Option<DType> {
        self.dtype.or(self.contains)
    }
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, attribute)| attribute)
    }

    /// Every value that the node needs: its inputs, and what its bodies capture.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        let captures = self.attributes.iter().flat_map(|(_, attribute)| match attribute {
            Attribute::Body(body) => body.captures.as_slice(),
            _ => &[],
        });
        self.inputs.iter().flatten().chain(captures).copied()
    }

    pub fn writes(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "node {:?} ({})", self.name, self.op_type)
    }
}

impl Graph {
    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        self.values.len() - 1
    }

    /// For each value, the index of the node that makes it.
    pub fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.writes().for_each(|value| producers[value] = Some(index));
        }
        producers
    }

    /// For each value, how often nodes and the graph's outputs use it.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        for value in self.nodes.iter().flat_map(Node::reads).chain(self.outputs.iter().copied()) {
            counts[value] += 1;
        }
        counts
    }

    /// Replaces each constant, in bodies too.
    pub fn replace_constants(
        &mut self,
        replace: &mut impl FnMut(&Arc<Constant>) -> Result<Arc<Constant>>,
    ) -> Result<()> {
        for constant in self.values.iter_mut().filter_map(|value| value.constant.as_mut()) {
            *constant = replace(constant)?;
        }
        for (_, attribute) in self.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
            if let Attribute::Body(body) = attribute {
                Arc::make_mut(body).graph.replace_constants(replace)?;
            }
        }
        Ok(())
    }

    /// Drops the nodes that no output depends on.
    pub fn prune(&mut self) {
        let mut needed = vec![false; self.values.len()];
        self.outputs.iter().for_each(|&value| needed[value] = true);
        self.nodes.reverse();
        self.nodes.retain(|node| {
            let keep = node.writes().any(|value| needed[value]);
            node.reads().for_each(|value| needed[value] |= keep);
            keep
        });
        self.nodes.reverse();
    }
}
