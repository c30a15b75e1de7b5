//! Questions that patterns ask of a graph. Each answers `None` for "no match".

use crate::ir::{Attribute, Constant, DType, Graph, Node, Size, ValueId};
use crate::ops::REWRITTEN;

pub struct Matcher<'a> {
    graph: &'a Graph,
    producers: Vec<Option<usize>>,
    pub uses: Vec<usize>,
}

impl<'a> Matcher<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, producers: graph.producers(), uses: graph.use_counts() }
    }

    /// The node that makes the value, however many use it.
    pub fn producer(&self, value: ValueId) -> Option<&'a Node> {
        Some(&self.graph.nodes[self.producers[value]?])
    }

    /// The node that makes the value, if nothing outside the pattern uses it: fusing would otherwise
    /// compute it twice.
    pub fn inner(&self, value: ValueId) -> Option<&'a Node> {
        if self.uses[value] == 1 { self.producer(value) } else { None }
    }

    /// The nodes that read the value.
    pub fn readers(&self, value: ValueId) -> impl Iterator<Item = &'a Node> {
        let later = &self.graph.nodes[self.producers[value].unwrap_or(0)..];
        later.iter().filter(move |node| node.reads().any(|read| read == value)).take(self.uses[value])
    }

    pub fn constant(&self, value: ValueId) -> Option<&'a Constant> {
        self.graph.values[value].constant.as_deref()
    }

    /// A constant without dimensions, which cannot change a result's rank.
    pub fn scalar(&self, value: ValueId) -> Option<f64> {
        Some(self.constant(value).filter(|constant| constant.shape.is_empty())?.load().ok()?.floats()[0])
    }

    /// A constant's one element, if it has at most one dimension: only a scalar's rank could change.
    pub fn lone(&self, value: ValueId) -> Option<f64> {
        Some(
            self.constant(value).filter(|one| one.size() == 1 && one.shape.len() <= 1)?.load().ok()?.floats()
                [0],
        )
    }

    pub fn dtype(&self, value: ValueId) -> Option<DType> {
        self.graph.values[value].dtype
    }

    /// Whether the value is this scalar, as closely as its type can hold it.
    pub fn is(&self, value: ValueId, expected: f64) -> bool {
        self.scalar(value).is_some_and(|scalar| self.is_close(value, scalar, expected))
    }

    /// Whether two numbers agree as closely as constants of the value's type can be expected to.
    pub fn is_close(&self, value: ValueId, found: f64, expected: f64) -> bool {
        let slack = if self.dtype(value).is_some_and(|dtype| dtype.is_half()) { 4e-3 } else { 1e-6 };
        (found - expected).abs() <= slack * expected.abs()
    }

    /// Whether they are one value, or the same conversion of one.
    pub fn are_alike(&self, a: ValueId, b: ValueId) -> bool {
        let source = |value| self.producer(value)?.operands::<1>("Cast");
        a == b || self.dtype(a) == self.dtype(b) && source(a).is_some() && source(a) == source(b)
    }

    /// Whether the host computes the value from shapes and lone constants, in few steps past `depth`.
    pub fn follows_from_shapes(&self, value: ValueId, depth: usize) -> bool {
        const ON_HOST: &[&str] =
            &["Cast", "Div", "Gather", "Mul", "Reciprocal", "Slice", "Sqrt", "Squeeze", "Unsqueeze"];
        let follows = |node: &Node| {
            ON_HOST.iter().any(|op_type| node.is_standard(op_type))
                && depth < 10
                && node.reads().all(|operand| self.follows_from_shapes(operand, depth + 1))
        };
        self.constant(value).is_some_and(|constant| constant.size() == 1)
            || self
                .producer(value)
                .is_some_and(|node| node.is_standard("Shape") || node.is_rewritten("Sizes") || follows(node))
    }

    /// The entries of a value that is shape arithmetic alone. Their tensors are numbered as the graph's values.
    pub fn sizes(&self, value: ValueId) -> Option<Vec<Size>> {
        let node = self.producer(value)?;
        let Attribute::Sizes(sizes) = node.attribute("sizes")? else { return None };
        let tensors: Vec<_> = node.reads().collect();
        Some(sizes.iter().map(|size| size.renumbered(&mut |index| tensors[index])).collect())
    }

    /// Whether a size is the last dimension of `x`, provided that `x` has four.
    pub fn is_last_of_four_dims(&self, size: &Size, x: ValueId) -> bool {
        let &Size::Dim { tensor, axis: 3 | -1 } = size else { return false };
        // ONNX Runtime takes the shape of a transpose from its input.
        let keeps_last = |node: &Node| {
            node.operands("Transpose") == Some([tensor])
                && matches!(node.attribute("perm"), Some(Attribute::Ints(order)) if order.ends_with(&[3]))
        };
        tensor == x || self.producer(x).is_some_and(keeps_last)
    }

    /// The start and the end of a slice that takes every element between them, on the last of four axes alone.
    pub fn bounds_on_fourth_axis(&self, slice: ValueId) -> Option<[ValueId; 2]> {
        let node = self.producer(slice).filter(|node| node.is_standard("Slice"))?;
        let input = |index: usize| node.inputs.get(index).copied().flatten();
        let has_unit_steps = input(4).is_none_or(|steps| self.lone(steps) == Some(1.0));
        if !has_unit_steps || !matches!(self.lone(input(3)?)?, 3.0 | -1.0) {
            return None;
        }
        Some([input(1)?, input(2)?])
    }

    /// The axes that a node has as an attribute, or in newer opsets as a constant second input.
    pub fn axes(&self, node: &Node) -> Option<Vec<i64>> {
        match node.attribute("axes") {
            Some(Attribute::Ints(axes)) => Some(axes.clone()),
            _ => Some(self.constant((*node.inputs.get(1)?)?)?.load().ok()?.ints()),
        }
    }

    /// The other operand of a commutative `op_type` node that has this scalar as one.
    pub fn beside(&self, node: &Node, op_type: &str, scalar: f64) -> Option<ValueId> {
        node.either_way(op_type, |a, b| self.is(b, scalar).then_some(a))
    }

    /// The operand and the factor of a multiplication or division by a scalar.
    pub fn scaled(&self, node: &Node) -> Option<(ValueId, f64)> {
        let divided = || node.operands("Div").and_then(|[x, divisor]| Some((x, 1.0 / self.scalar(divisor)?)));
        node.either_way("Mul", |x, factor| Some((x, self.scalar(factor)?))).or_else(divided)
    }
}

impl Node {
    /// A node of the rewrites' own domain. Its name and outputs are filled in later.
    pub(super) fn rewritten<const N: usize>(
        op_type: &str,
        inputs: &[Option<ValueId>],
        attributes: [(&str, Attribute); N],
    ) -> Self {
        let attributes = attributes.map(|(name, attribute)| (name.to_owned(), attribute)).into();
        Self {
            domain: REWRITTEN.into(),
            op_type: op_type.into(),
            version: 1,
            inputs: inputs.into(),
            attributes,
            ..Self::default()
        }
    }

    pub(super) fn is_rewritten(&self, op_type: &str) -> bool {
        self.domain == REWRITTEN && self.op_type == op_type
    }

    pub(super) fn is_standard(&self, op_type: &str) -> bool {
        self.domain.is_empty() && self.op_type == op_type
    }

    /// The inputs of an `ai.onnx` node of this type that has exactly `N`.
    pub(super) fn operands<const N: usize>(&self, op_type: &str) -> Option<[ValueId; N]> {
        if !self.is_standard(op_type) {
            return None;
        }
        self.inputs.iter().copied().collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// Tries a commutative node's operands in both orders.
    pub(super) fn either_way<T>(
        &self,
        op_type: &str,
        f: impl Fn(ValueId, ValueId) -> Option<T>,
    ) -> Option<T> {
        let [a, b] = self.operands(op_type)?;
        f(a, b).or_else(|| f(b, a))
    }
}
