//! `softmax(queries @ transposed_keys * scale + mask) @ values`, in the spellings that exports use.
//!
//! Each function peels one optional layer off a value, notes it in the node, and returns what is left.

use std::collections::HashMap;

use super::Matcher;
use crate::ir::{Attribute, DType, Graph, Node, Size, Value, ValueId};
use crate::ops::AttendInput::{self, *};

/// A fill this low leaves its key no weight, so that a choice can become a boolean mask.
const HIGHEST_FILL: f64 = -1e30;

/// The node being put together.
#[derive(Clone)]
struct Attend<'a> {
    graph: &'a Matcher<'a>,
    node: Node,
    divides: [i64; 3],
    repeated_keys: Option<ValueId>,
}

impl Attend<'_> {
    fn set(&mut self, input: AttendInput, value: ValueId) {
        self.node.inputs[input as usize] = Some(value);
    }

    fn attribute(&mut self, name: &str, attribute: Attribute) {
        self.node.attributes.push((name.into(), attribute));
    }

    /// `Where(IsNaN(weights), 0, weights)`.
    fn unguarded(&mut self, value: ValueId) -> Option<ValueId> {
        let graph = self.graph;
        let [is_nan, zero, weights] = graph.inner(value)?.operands("Where")?;
        let guards = graph.inner(is_nan)?.operands("IsNaN")? == [weights] && graph.lone(zero)? == 0.0;
        if !guards {
            return None;
        }
        self.attribute("guarded", Attribute::Int(1));
        Some(weights)
    }

    /// A product with, or a quotient by, something that the host knows.
    fn unscaled(&mut self, value: ValueId, input: AttendInput) -> ValueId {
        let graph = self.graph;
        let scaling = graph.inner(value).and_then(|node| {
            let by = |x, factor| graph.follows_from_shapes(factor, 0).then_some((x, factor));
            let divided = node.operands("Div").and_then(|[x, divisor]| by(x, divisor));
            Some((divided.or_else(|| node.either_way("Mul", by))?, divided.is_some()))
        });
        let Some(((x, factor), divides)) = scaling else { return value };
        self.set(input, factor);
        self.divides[input as usize - QueryScale as usize] = divides.into();
        x
    }

    /// `Reshape(Expand(Unsqueeze(x, 2)))`.
    fn unrepeated(&mut self, repeated: ValueId, inputs: [AttendInput; 2]) -> Option<ValueId> {
        let graph = self.graph;
        let reshape =
            graph.producer(repeated).filter(|node| node.attribute("allowzero").is_none_or(is_zero))?;
        let [expanded, repeated_target] = reshape.operands("Reshape")?;
        let [widened, expanded_target] = graph.producer(expanded)?.operands("Expand")?;
        let unsqueeze = graph.producer(widened).filter(|node| node.is_standard("Unsqueeze"))?;
        if graph.axes(unsqueeze)? != [2] {
            return None;
        }
        self.set(inputs[0], expanded_target);
        self.set(inputs[1], repeated_target);
        unsqueeze.inputs[0]
    }

    fn repeated_keys(&mut self, transposed: ValueId) -> Option<ValueId> {
        let node = self.graph.producer(transposed)?;
        let swaps = matches!(node.attribute("perm"), Some(Attribute::Ints(order)) if *order == [0, 1, 3, 2]);
        if !swaps {
            return None;
        }
        let [keys] = node.operands("Transpose")?;
        let source = self.unrepeated(keys, [ExpandedKeys, RepeatedKeys])?;
        self.repeated_keys = Some(keys);
        Some(source)
    }

    /// `mask[:, :, :, :keys.shape[-2]]`, which would keep the repeated keys in the graph for their length.
    fn untrimmed(&mut self, input: AttendInput) -> Option<()> {
        let graph = self.graph;
        let mask = self.node.inputs[input as usize]?;
        let [start, end] = graph.bounds_on_fourth_axis(mask)?;
        let [Size::Dim { tensor, axis: 2 | -2 }] = *graph.sizes(end)? else { return None };
        if graph.lone(start)? != 0.0 || tensor != self.repeated_keys? {
            return None;
        }
        let slice = graph.producer(mask)?;
        let name = if matches!(input, Mask) { "mask_axis" } else { "condition_axis" };
        self.attribute(name, Attribute::Int(graph.lone(slice.inputs[3]?)? as i64));
        self.set(input, slice.inputs[0]?);
        Some(())
    }

    fn choose(&mut self, condition: ValueId, keeps: bool, fill: f64) {
        self.set(Condition, condition);
        self.attribute("keeps", Attribute::Int(keeps.into()));
        self.attribute("fill", Attribute::Float(fill as f32));
    }

    /// `Where(condition, scores, fill)`, either way round.
    fn unfilled(&mut self, value: ValueId) -> Option<ValueId> {
        let [condition, a, b] = self.graph.inner(value)?.operands("Where")?;
        let fill = |value| {
            let is_float32 = |fill: f64| f64::from(fill as f32) == fill;
            self.graph.lone(value).filter(|&fill| fill <= HIGHEST_FILL && is_float32(fill))
        };
        if let Some(fill) = fill(b) {
            self.choose(condition, true, fill);
            return Some(a);
        }
        self.choose(condition, false, fill(a)?);
        Some(b)
    }

    fn unreshaped(&mut self, value: ValueId, input: AttendInput) -> Option<ValueId> {
        let node = self.graph.inner(value).filter(|node| node.attribute("allowzero").is_none_or(is_zero))?;
        let [x, target] = node.operands("Reshape")?;
        self.set(input, target);
        Some(x)
    }

    fn has(&self, input: AttendInput) -> bool {
        self.node.inputs[input as usize].is_some()
    }

    /// Everything from the queries and keys up to where the mask is added.
    fn with_scores(mut self, value: ValueId) -> Option<Self> {
        let value = self.unfilled(value).unwrap_or(value);
        let value = if self.has(Ungrouped) { self.unreshaped(value, Grouped)? } else { value };
        let product = self.unscaled(value, ScoreScale);
        let [queries, keys] = self.graph.inner(product)?.operands("MatMul")?;
        let queries = self.unscaled(queries, QueryScale);
        let keys = self.unscaled(keys, KeyScale);
        let keys = self.repeated_keys(keys).unwrap_or(keys);
        self.set(Queries, queries);
        self.set(Keys, keys);
        Some(self)
    }

    /// Under a guard, `Where(condition, 0, -inf)` needs no kernel: MLX takes the condition itself.
    fn with_mask(mut self, mask: ValueId) -> Self {
        let graph = self.graph;
        let hides = |&[_, zero, fill]: &[ValueId; 3]| {
            graph.lone(zero) == Some(0.0) && graph.lone(fill) == Some(f64::NEG_INFINITY)
        };
        match graph.producer(mask).and_then(|node| node.operands("Where")).filter(hides) {
            Some([condition, ..]) if self.node.attribute("guarded").is_some() && !self.has(Condition) => {
                self.choose(condition, true, f64::NEG_INFINITY);
                self.attribute("adds_fill", Attribute::Int(1));
            }
            _ => self.set(Mask, mask),
        }
        self
    }
}

fn is_zero(attribute: &Attribute) -> bool {
    matches!(attribute, Attribute::Int(0))
}

pub fn scaled_dot_product(graph: &Matcher, last: &Node) -> Option<Node> {
    let [weights, values] = last.operands("MatMul")?;
    let node = Node::rewritten("Attend", &[None; Ungrouped as usize + 1], []);
    let mut attend = Attend { graph, node, divides: [0; 3], repeated_keys: None };

    // Softmax always works in at least float32, so casts to that and back change nothing.
    let uncast = |value| graph.inner(value).and_then(|node| node.operands("Cast")).map_or(value, |[x]| x);
    let guarded = attend.unguarded(uncast(weights));
    let weights = guarded.unwrap_or(uncast(weights));
    // A guard reads the weights twice.
    if graph.uses[weights] != 1 + usize::from(guarded.is_some()) {
        return None;
    }
    let softmax = graph.producer(weights)?;
    let [logits] = softmax.operands("Softmax")?;
    let dtype = graph.dtype(values)?;
    let wide = graph.dtype(logits)?;
    let logits = uncast(logits);
    let is_widened = wide == DType::F32 && dtype.is_half();
    if graph.dtype(logits)? != dtype || !(wide == dtype || is_widened) {
        return None;
    }

    let logits = attend.unreshaped(logits, Ungrouped).unwrap_or(logits);
    let masked = graph
        .inner(logits)?
        .either_way("Add", |scores, mask| Some(attend.clone().with_scores(scores)?.with_mask(mask)));
    let mut attend = masked.or_else(|| attend.with_scores(logits))?;
    let values = attend.unrepeated(values, [ExpandedValues, RepeatedValues]).unwrap_or(values);
    attend.set(Values, values);
    attend.untrimmed(Mask);
    attend.untrimmed(Condition);
    attend.attribute("divides", Attribute::Ints(attend.divides.into()));
    attend.node.attributes.extend(softmax.attributes.iter().cloned());
    Some(Node { version: softmax.version, ..attend.node })
}

/// Passes each mask through one `FiniteMask`, which all layers share.
pub fn keep_masks_finite(graph: &mut Graph) {
    let mut finite = HashMap::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        if node.is_rewritten("Attend")
            && let Some(mask) = node.inputs[Mask as usize]
            && matches!(graph.values[mask].dtype, Some(DType::F32 | DType::BF16))
        {
            node.inputs[Mask as usize] = Some(*finite.entry(mask).or_insert_with(|| {
                let value = graph.add_value(Value { constant: None, ..graph.values[mask].clone() });
                let guard = Node::rewritten("FiniteMask", &[Some(mask)], []);
                graph.nodes.push(Node { name: node.name.clone(), outputs: vec![Some(value)], ..guard });
                value
            }));
        }
        graph.nodes.push(node);
    }
}
