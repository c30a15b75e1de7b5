//! Shape arithmetic, which exports spell with a dozen nodes for one Reshape, as one node.

use std::collections::HashMap;

use super::Matcher;
use crate::ir::{Attribute, DType, Graph, Node, Size, SizeOperator, ValueId};
use crate::ops::slice_span;

/// Values that are used twice double an expression's terms, so longer ones stay as nodes.
const MOST_TERMS: usize = 32;

/// No shape has more entries.
const MOST_ENTRIES: usize = 32;

/// What is known of an integer or boolean value.
#[derive(Clone)]
enum Symbolic {
    /// All the dimensions of a tensor, whose rank is unknown.
    ShapeOf(ValueId),
    Scalar(Size),
    Vector(Vec<Size>),
}

impl Symbolic {
    fn entries(&self) -> Option<&[Size]> {
        match self {
            Self::ShapeOf(_) => None,
            Self::Scalar(size) => Some(std::slice::from_ref(size)),
            Self::Vector(sizes) => Some(sizes),
        }
    }

    fn numbers(&self) -> Option<Vec<i64>> {
        let number = |size: &Size| if let &Size::Known(value) = size { Some(value) } else { None };
        self.entries()?.iter().map(number).collect()
    }

    fn entry(&self, index: i64) -> Option<Size> {
        match self {
            &Self::ShapeOf(tensor) => Some(Size::Dim { tensor, axis: index }),
            Self::Scalar(_) => None,
            Self::Vector(sizes) => {
                let at = if index < 0 { index + sizes.len() as i64 } else { index };
                sizes.get(usize::try_from(at).ok()?).cloned()
            }
        }
    }

    /// Combines operands that broadcast, entry by entry.
    fn zip<const N: usize>(operands: [Self; N], combine: impl Fn([Size; N]) -> Size) -> Option<Self> {
        let columns: Vec<_> = operands.iter().map(Self::entries).collect::<Option<_>>()?;
        let count = columns.iter().map(|column| column.len()).find(|&len| len != 1).unwrap_or(1);
        if columns.iter().any(|column| ![1, count].contains(&column.len())) {
            return None;
        }
        let entry = |at: usize| {
            combine(std::array::from_fn(|index: usize| columns[index][at % columns[index].len()].clone()))
        };
        if operands.iter().all(|operand| matches!(operand, Self::Scalar(_))) {
            return Some(Self::Scalar(entry(0)));
        }
        Some(Self::Vector((0..count).map(entry).collect()))
    }
}

struct Tracer<'a> {
    graph: &'a Matcher<'a>,
    known: HashMap<ValueId, Symbolic>,
}

impl Tracer<'_> {
    fn input(&self, node: &Node, index: usize) -> Option<Symbolic> {
        let value = (*node.inputs.get(index)?)?;
        let Some(constant) = self.graph.constant(value) else { return self.known.get(&value).cloned() };
        if !constant.dtype.is_signed_int() || constant.shape.len() > 1 || constant.size() > MOST_ENTRIES {
            return None;
        }
        let mut sizes: Vec<_> = constant.load().ok()?.ints().into_iter().map(Size::Known).collect();
        if constant.shape.is_empty() {
            sizes.pop().map(Symbolic::Scalar)
        } else {
            Some(Symbolic::Vector(sizes))
        }
    }

    fn vector(&self, node: &Node, index: usize) -> Option<Vec<Size>> {
        if let Symbolic::Vector(sizes) = self.input(node, index)? { Some(sizes) } else { None }
    }

    /// A constant input with one element, or `default` if the node lacks that input.
    fn number(&self, node: &Node, index: usize, default: Option<i64>) -> Option<i64> {
        if node.inputs.get(index).copied().flatten().is_none() {
            return default;
        }
        if let [number] = *self.input(node, index)?.numbers()? { Some(number) } else { None }
    }

    fn binary(&self, node: &Node, operator: SizeOperator) -> Option<Symbolic> {
        if self.graph.dtype(node.inputs[0]?)? != DType::I64 {
            return None;
        }
        Symbolic::zip([self.input(node, 0)?, self.input(node, 1)?], |sizes| Size::binary(operator, sizes))
    }

    fn gather(&self, node: &Node) -> Option<Symbolic> {
        let data = self.input(node, 0)?;
        let indices = self.input(node, 1)?;
        let mut sizes: Vec<_> = indices.numbers()?.iter().map(|&at| data.entry(at)).collect::<Option<_>>()?;
        match indices {
            Symbolic::Scalar(_) => sizes.pop().map(Symbolic::Scalar),
            _ => Some(Symbolic::Vector(sizes)),
        }
    }

    fn slice(&self, node: &Node) -> Option<Symbolic> {
        let sizes = self.vector(node, 0)?;
        if !matches!(self.number(node, 3, Some(0))?, 0 | -1) || self.number(node, 4, Some(1))? != 1 {
            return None;
        }
        let span =
            slice_span(sizes.len() as i64, self.number(node, 1, None)?, self.number(node, 2, None)?, 1);
        Some(Symbolic::Vector(sizes[span.start as usize..][..span.len as usize].to_vec()))
    }

    fn result_of(&self, node: &Node) -> Option<Symbolic> {
        if !node.domain.is_empty() {
            return None;
        }
        let on_first_axis = matches!(node.attribute("axis"), None | Some(Attribute::Int(0 | -1)));
        let is_whole = matches!(node.attribute("start"), None | Some(Attribute::Int(0)))
            && node.attribute("end").is_none();
        let lists_first_axis = || matches!(self.graph.axes(node).as_deref(), Some([0 | -1]));
        match node.op_type.as_str() {
            "Shape" if is_whole => Some(Symbolic::ShapeOf(node.inputs[0]?)),
            "Gather" if on_first_axis => self.gather(node),
            "Slice" => self.slice(node),
            "Concat" if on_first_axis => {
                let parts = (0..node.inputs.len()).map(|index| self.vector(node, index));
                Some(Symbolic::Vector(parts.collect::<Option<Vec<_>>>()?.concat()))
            }
            "Unsqueeze" => match self.input(node, 0)? {
                Symbolic::Scalar(size) if lists_first_axis() => Some(Symbolic::Vector(vec![size])),
                _ => None,
            },
            "Squeeze" => match &*self.vector(node, 0)? {
                [size] if lists_first_axis() => Some(Symbolic::Scalar(size.clone())),
                _ => None,
            },
            "Reshape" if self.number(node, 1, None) == Some(-1) => {
                Some(Symbolic::Vector(self.input(node, 0)?.entries()?.to_vec()))
            }
            "Add" => self.binary(node, SizeOperator::Add),
            "Sub" => self.binary(node, SizeOperator::Sub),
            "Mul" => self.binary(node, SizeOperator::Mul),
            "Div" => self.binary(node, SizeOperator::Div),
            "Equal" => self.binary(node, SizeOperator::Equal),
            "Where" => {
                let operands = [self.input(node, 0)?, self.input(node, 1)?, self.input(node, 2)?];
                Symbolic::zip(operands, Size::choice)
            }
            _ => None,
        }
    }
}

fn node_for(result: &Symbolic) -> Option<Node> {
    let mut tensors = Vec::new();
    let mut number = |tensor| {
        if !tensors.contains(&Some(tensor)) {
            tensors.push(Some(tensor));
        }
        tensors.iter().position(|&known| known == Some(tensor)).expect("it is there now")
    };
    let sizes = result.entries()?.iter().map(|size| size.renumbered(&mut number)).collect();
    let is_scalar = matches!(result, Symbolic::Scalar(_));
    let attributes = [("sizes", Attribute::Sizes(sizes)), ("is_scalar", Attribute::Int(is_scalar.into()))];
    Some(Node::rewritten("Sizes", &tensors, attributes))
}

pub fn fold(graph: &mut Graph) {
    let matcher = Matcher::new(graph);
    let mut tracer = Tracer { graph: &matcher, known: HashMap::new() };
    let mut replacements = Vec::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        let &[Some(output)] = node.outputs.as_slice() else { continue };
        let dtype = graph.values[output].dtype;
        if !matches!(dtype, Some(DType::I64 | DType::Bool)) {
            continue;
        }
        let Some(result) = tracer.result_of(node) else { continue };
        let entries = result.entries().unwrap_or_default();
        if entries.len() > MOST_ENTRIES || entries.iter().any(|size| size.terms() > MOST_TERMS) {
            continue;
        }
        if dtype == Some(DType::I64)
            && let Some(folded) = node_for(&result)
        {
            replacements
                .push((index, Node { name: node.name.clone(), outputs: node.outputs.clone(), ..folded }));
        }
        tracer.known.insert(output, result);
    }
    for (index, node) in replacements {
        graph.nodes[index] = node;
    }
    graph.prune();
}
