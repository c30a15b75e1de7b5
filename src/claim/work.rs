//! Estimates each node's work before any run, from the sizes that the graph declares.
//!
//! Where it declares none, the inputs are taken to be large, and their element counts are carried through
//! the nodes. The figures are floats, so that no declared size can overflow them.

use itertools::Itertools;

use crate::ir::{Attribute, DType, Graph, Node, ValueId, shape};

/// What a pass over one element in memory costs, in multiply-adds.
pub const ELEMENT: f64 = 8.0;

/// An input's unknown size. No more than two count, as in an image or a batch of sequences.
const UNKNOWN_SIZE: f64 = 1024.0;
/// The unknown length of a sequence or a loop. Models that stream see only a few steps in a run.
const UNKNOWN_STEPS: f64 = 128.0;
/// Typical of a decision tree.
const TREE_DEPTH: f64 = 8.0;

#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// In multiply-adds.
    pub work: f64,
    pub launches: f64,
}

pub struct Estimate {
    /// For each value.
    pub elements: Vec<f64>,
    /// For each node.
    pub costs: Vec<Cost>,
}

/// A guess at one node, from the sizes of its operands.
struct Guess {
    /// The size of its results, where the graph does not declare that.
    elements: f64,
    /// Beside the pass over its results.
    multiply_adds: f64,
    is_view: bool,
}

impl Guess {
    fn view(elements: f64) -> Self {
        Self { elements, multiply_adds: 0.0, is_view: true }
    }

    fn pass(elements: f64) -> Self {
        Self::product(elements, 0.0)
    }

    /// Each result is a sum of `depth` products.
    fn product(elements: f64, depth: f64) -> Self {
        Self { elements, multiply_adds: elements * depth, is_view: false }
    }
}

impl Estimate {
    pub fn of(graph: &Graph) -> Self {
        let producers = graph.producers();
        let unknown_sizes = |value| match declared(graph, value) {
            Some(dims) => dims.iter().filter(|&&dim| dim < 0).count().min(2),
            None => 2,
        };
        let inputs = (0..graph.values.len()).filter(|&value| producers[value].is_none());
        let most_unknown = inputs.clone().map(unknown_sizes).max().unwrap_or(0);
        let mut elements = vec![0.0; graph.values.len()];
        for value in inputs {
            // Beside an input with an unknown length too, a lone unknown size is a batch, and usually 1.
            let exponent = if unknown_sizes(value) == most_unknown { most_unknown } else { 0 };
            elements[value] = known_elements(graph, value) * UNKNOWN_SIZE.powi(exponent as i32);
        }
        Self::from_inputs(graph, elements)
    }

    fn from_inputs(graph: &Graph, elements: Vec<f64>) -> Self {
        let mut estimate = Self { elements, costs: Vec::new() };
        for node in &graph.nodes {
            let cost = estimate.add_node(graph, node);
            estimate.costs.push(cost);
        }
        estimate
    }

    fn add_node(&mut self, graph: &Graph, node: &Node) -> Cost {
        let operands = Operands { graph, node, elements: &self.elements };
        let guess = operands.guess();
        let weights = operands.weights();
        let bodies = self.bodies(node);
        let mut touched = guess.elements;
        for value in node.writes() {
            let known = known_elements(graph, value);
            self.elements[value] =
                if fixed(graph, value).is_some() { known } else { guess.elements.max(known) };
            touched = touched.max(known);
        }
        if let Some(cost) = bodies {
            return cost;
        }
        if guess.is_view {
            return Cost::default();
        }
        // With few rows, reading the weights takes longer than multiplying by them.
        touched += weights.min(guess.multiply_adds);
        let work = guess.multiply_adds + touched * ELEMENT;
        // Arithmetic on shapes stays on the host.
        let is_shape = node.writes().all(|value| graph.values[value].dtype == Some(DType::I64));
        Cost { work, launches: if is_shape { 0.0 } else { 1.0 } }
    }

    /// The cost of a node's heavier branch, or of all turns of its loop.
    fn bodies(&self, node: &Node) -> Option<Cost> {
        let turns = if node.op_type == "If" { 1.0 } else { UNKNOWN_STEPS };
        let costs = node.attributes.iter().filter_map(|(_, attribute)| {
            let Attribute::Body(body) = attribute else { return None };
            let graph = &body.graph;
            let mut elements: Vec<_> =
                (0..graph.values.len()).map(|value| known_elements(graph, value)).collect();
            // A body's inputs end with the node's own, and then what it captures.
            let outer = node.inputs.iter().copied().chain(body.captures.iter().copied().map(Some));
            for (&inner, outer) in graph.inputs.iter().rev().zip(outer.rev()) {
                if let (None, Some(outer)) = (fixed(graph, inner), outer) {
                    elements[inner] = self.elements[outer];
                }
            }
            let costs = Self::from_inputs(graph, elements).costs;
            Some(Cost {
                work: turns * costs.iter().map(|cost| cost.work).sum::<f64>(),
                launches: turns * costs.iter().map(|cost| cost.launches).sum::<f64>(),
            })
        });
        costs.max_by(|a, b| a.work.total_cmp(&b.work))
    }
}

fn declared(graph: &Graph, value: ValueId) -> Option<&[i64]> {
    let value = &graph.values[value];
    match &value.constant {
        Some(constant) => Some(&constant.shape),
        None => value.declared_shape.as_deref(),
    }
}

/// The value's shape, if all of it is known.
fn fixed(graph: &Graph, value: ValueId) -> Option<&[i64]> {
    declared(graph, value).filter(|dims| dims.iter().all(|&dim| dim >= 0))
}

/// The product of the sizes that are known.
fn product(dims: &[i64]) -> f64 {
    dims.iter().filter(|&&dim| dim >= 0).map(|&dim| dim as f64).product()
}

fn known_elements(graph: &Graph, value: ValueId) -> f64 {
    declared(graph, value).map_or(1.0, product)
}

/// A node, with the estimated sizes of what it reads.
struct Operands<'a> {
    graph: &'a Graph,
    node: &'a Node,
    elements: &'a [f64],
}

impl Operands<'_> {
    fn value(&self, index: usize) -> Option<ValueId> {
        *self.node.inputs.get(index)?
    }

    fn count(&self, index: usize) -> f64 {
        self.value(index).map_or(0.0, |value| self.elements[value])
    }

    fn fixed(&self, index: usize) -> Option<&[i64]> {
        fixed(self.graph, self.value(index)?)
    }

    /// The size of an axis, counted from the end, if it is known.
    fn size_from_end(&self, index: usize, axis: usize) -> Option<f64> {
        let size = *declared(self.graph, self.value(index)?)?.iter().rev().nth(axis)?;
        (size > 0).then_some(size as f64)
    }

    fn int(&self, name: &str) -> Option<i64> {
        match self.node.attribute(name)? {
            Attribute::Int(value) => Some(*value),
            _ => None,
        }
    }

    fn stride(&self) -> f64 {
        match self.node.attribute("strides") {
            Some(Attribute::Ints(strides)) => product(strides).max(1.0),
            _ => 1.0,
        }
    }

    fn largest(&self) -> f64 {
        self.node.reads().map(|value| self.elements[value]).fold(0.0, f64::max)
    }

    /// The elements of its constant matrices, and of the attributes in which classical models keep theirs.
    fn weights(&self) -> f64 {
        let constants = self.node.reads().filter_map(|value| self.graph.values[value].constant.as_ref());
        let matrices = constants.filter(|constant| constant.shape.len() > 1);
        let attributes = self.node.attributes.iter().map(|(_, attribute)| match attribute {
            Attribute::Floats(floats) => floats.len() as f64,
            _ => 0.0,
        });
        matrices.map(|constant| product(&constant.shape)).chain(attributes).sum()
    }

    fn guess(&self) -> Guess {
        let op_type = self.node.op_type.as_str();
        let second = if op_type.starts_with("QLinear") || op_type == "QGemm" { 3 } else { 1 };
        let known = match op_type {
            "Shape" | "Size" => Some(Guess::view(1.0)),
            "Flatten" | "Identity" | "Reshape" | "Slice" | "Split" | "Squeeze" | "Transpose"
            | "Unsqueeze" => Some(Guess::view(self.count(0))),
            "ConstantOfShape" | "Expand" | "Range" | "Tile" => Some(self.generated()),
            "Gather" | "GatherBlockQuantized" => self.lookup(),
            "Resize" | "Upsample" => Some(Guess::pass(4.0 * self.count(0))),
            "Conv" | "ConvInteger" | "DeformConv" | "FusedConv" | "QLinearConv" => self.convolution(second),
            "ConvTranspose" => self.transposed_convolution(),
            "GRU" | "LSTM" | "RNN" => self.recurrence(),
            "DFT" | "Einsum" | "STFT" => Some(Guess::product(self.largest(), UNKNOWN_STEPS)),
            _ if op_type.starts_with("TreeEnsemble") => self.forest(),
            _ if op_type.contains("MatMul") || op_type.contains("Gemm") => Some(self.matrix_product(second)),
            _ => None,
        };
        known.unwrap_or_else(|| self.any_other())
    }

    fn generated(&self) -> Guess {
        let known = self.node.writes().map(|value| known_elements(self.graph, value)).fold(0.0, f64::max);
        let is_fixed = self.node.writes().all(|value| fixed(self.graph, value).is_some());
        Guess::pass(if is_fixed { known } else { self.largest().max(known * UNKNOWN_STEPS) })
    }

    fn lookup(&self) -> Option<Guess> {
        let axis = self.int("axis").or(self.int("gather_axis")).unwrap_or(0);
        let dims = declared(self.graph, self.value(0)?)?;
        let rows = *dims.get(shape::axis(axis, dims.len()).ok()?)?;
        (rows > 0).then(|| Guess::pass(self.count(1) * self.count(0) / rows as f64))
    }

    fn convolution(&self, weight: usize) -> Option<Guess> {
        let [filters, channels, kernel @ ..] = self.fixed(weight)? else { return None };
        let channels = *channels as f64;
        let all_channels = channels * self.int("group").unwrap_or(1) as f64;
        let mut positions = self.count(0) / all_channels.max(1.0) / self.stride();
        if kernel.len() == 1 && self.size_from_end(0, 0).is_none() {
            positions = positions.min(UNKNOWN_STEPS);
        }
        Some(Guess::product(positions.max(1.0) * *filters as f64, channels * product(kernel)))
    }

    fn transposed_convolution(&self) -> Option<Guess> {
        let [channels, filters, kernel @ ..] = self.fixed(1)? else { return None };
        let groups = (self.int("group").unwrap_or(1) as f64).max(1.0);
        let channels = (*channels as f64).max(1.0);
        let positions = self.count(0) / channels * self.stride();
        let depth = channels / groups * product(kernel) / self.stride();
        Some(Guess::product(positions * *filters as f64 * groups, depth))
    }

    fn recurrence(&self) -> Option<Guess> {
        let &[directions, _, width] = self.fixed(1)? else { return None };
        let results = (directions as f64 * self.size_from_end(2, 0)?).max(1.0);
        let mut steps = self.count(0) / (width as f64).max(1.0);
        let length_from_end = if self.int("layout") == Some(1) { 1 } else { 2 };
        if self.size_from_end(0, length_from_end).is_none() {
            steps = steps.min(UNKNOWN_STEPS);
        }
        Some(Guess::product(steps.max(1.0) * results, (self.count(1) + self.count(2)) / results))
    }

    fn matrix_product(&self, second: usize) -> Guess {
        let a_is_turned = usize::from(self.int("transA") == Some(1));
        let b_is_turned = usize::from(self.int("transB") == Some(1));
        let depth = (self.int("K").map(|depth| (depth as f64).max(1.0)))
            .or(self.size_from_end(0, a_is_turned))
            .or(self.size_from_end(second, 1 - b_is_turned))
            .unwrap_or(UNKNOWN_SIZE);
        let columns = (self.int("N").map(|columns| columns as f64))
            .or(self.size_from_end(second, b_is_turned))
            .unwrap_or(UNKNOWN_SIZE);
        Guess::product((self.count(0) / depth).max(1.0) * columns, depth)
    }

    /// A row meets only one path through each tree, however many nodes those have.
    fn forest(&self) -> Option<Guess> {
        let attribute = self.node.attribute("tree_roots").or(self.node.attribute("nodes_treeids"))?;
        let Attribute::Ints(trees) = attribute else { return None };
        let rows = self.count(0) / self.size_from_end(0, 0).unwrap_or(1.0);
        let trees = trees.iter().unique().count() as f64;
        Some(Guess::product(rows, trees * TREE_DEPTH * ELEMENT))
    }

    /// Elementwise work, unless the node has attention's products or weights that each row meets.
    fn any_other(&self) -> Guess {
        let op_type = &self.node.op_type;
        let is_attention = op_type.ends_with("Attention");
        let is_model = ["Classifier", "Regressor", "MoE"].iter().any(|kind| op_type.ends_with(kind));
        if !is_attention && !is_model {
            return Guess::pass(self.largest());
        }
        let width = self.size_from_end(0, 0).unwrap_or(1.0);
        let scores = if is_attention { 2.0 * UNKNOWN_STEPS } else { 0.0 };
        Guess::product(self.count(0), scores + self.weights() / width)
    }
}
