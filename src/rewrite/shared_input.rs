//! Products of one input with several constant matrices, such as queries, keys and values, as one product.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use crate::bind::Rules;
use crate::ir::{Attribute, Constant, DType, Graph, Node, Tensor, Value, ValueId};
use crate::ops::REWRITTEN;

/// Each part's results then start where a GPU's kernels can load whole vectors.
const WIDTH_UNIT: i64 = 8;

/// The results of a merged product are all live at once. With no limit, a decoder would hold every
/// layer's projections of its encoder's output.
const MOST_PARTS: usize = 4;

/// Those of a single row are small, as when every layer is conditioned on one vector.
const MOST_PARTS_FOR_ONE_ROW: usize = 32;

/// One operand of a product that has a part for each of its results.
struct Weight {
    index: usize,
    constant: Arc<Constant>,
    /// Whether the results go along its last axis, and not its first.
    by_column: bool,
}

/// What has to agree for two products to become one.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    op_type: String,
    /// The operands that are not weights.
    shared: Vec<Option<ValueId>>,
    /// Each weight's index and type, and its dimensions with the width left out.
    weights: Vec<(usize, DType, Vec<i64>)>,
    attributes: Vec<(String, Vec<i64>)>,
}

struct Product {
    node: usize,
    matrix: ValueId,
    width: i64,
    weights: Vec<Weight>,
}

/// The index of each of a product's weights, and whether the results go along its last axis.
fn weight_indices(node: &Node) -> Option<&'static [(usize, bool)]> {
    let is_transposed = matches!(node.attribute("transB"), Some(&Attribute::Int(flag)) if flag != 0);
    match (node.domain.as_str(), node.op_type.as_str()) {
        ("", "Gemm") if is_transposed => Some(&[(1, false), (2, true)]),
        ("", "MatMul" | "Gemm") | (REWRITTEN, "Linear") => Some(&[(1, true), (2, true)]),
        ("", "Conv") if matches!(node.attribute("group"), None | Some(Attribute::Int(1))) => {
            Some(&[(1, false), (2, false)])
        }
        (REWRITTEN, "Int8MatMul") => Some(&[(1, true), (4, true), (5, true)]),
        ("com.microsoft", "MatMulNBits") => Some(&[(1, false), (2, false), (3, false), (5, true)]),
        _ => None,
    }
}

fn describe(graph: &Graph, index: usize) -> Option<(Kind, Product)> {
    let node = &graph.nodes[index];
    let indices = weight_indices(node)?;
    let matrix = graph.values[node.inputs[1]?].constant.as_ref()?;
    let width = match (node.attribute("N"), &*matrix.shape) {
        (Some(&Attribute::Int(width)), _) => width,
        (None, &[_, columns]) if indices[0].1 => columns,
        (None, &[rows, _]) => rows,
        // With a wider window, the results are large and the launches few by comparison.
        (None, &[outputs, _, 1] | &[outputs, _, 1, 1]) if node.is_standard("Conv") => outputs,
        _ => return None,
    };
    if width == 0 || width % WIDTH_UNIT != 0 {
        return None;
    }
    let mut kind = Kind {
        op_type: node.op_type.clone(),
        shared: node.inputs.clone(),
        weights: vec![],
        attributes: vec![],
    };
    for (name, attribute) in &node.attributes {
        let value = match attribute {
            Attribute::Int(_) if name == "N" => vec![],
            Attribute::Int(value) => vec![*value],
            Attribute::Ints(values) => values.clone(),
            Attribute::Float(value) => vec![value.to_bits().into()],
            Attribute::String(text) => text.bytes().map(i64::from).collect(),
            _ => return None,
        };
        kind.attributes.push((name.clone(), value));
    }
    let mut weights = Vec::new();
    for &(index, by_column) in indices {
        let Some(value) = kind.shared.get_mut(index).and_then(Option::take) else { continue };
        let constant = graph.values[value].constant.clone()?;
        let mut dims = constant.shape.to_vec();
        let along = if by_column { dims.last_mut()? } else { dims.first_mut()? };
        if *along == 0 || *along % width != 0 || by_column && *along != width || constant.dtype.bits() < 8 {
            return None;
        }
        *along /= width;
        kind.weights.push((index, constant.dtype, dims));
        weights.push(Weight { index, constant, by_column });
    }
    Some((kind, Product { node: index, matrix: node.inputs[1]?, width, weights }))
}

fn add_constant(graph: &mut Graph, name: &str, constant: Constant) -> ValueId {
    let dtype = Some(constant.dtype);
    graph.add_value(Value {
        name: name.into(),
        dtype,
        constant: Some(Arc::new(constant)),
        ..Value::default()
    })
}

/// Joined weights by their parts and the axis, so that layers that shared the parts share the whole.
type Joins = HashMap<(Vec<*const Constant>, usize), ValueId>;

/// The one product, and the split that gives each of the old results.
fn merged(graph: &mut Graph, products: &[Product], joins: &mut Joins) -> Option<[Node; 2]> {
    let mut node = graph.nodes[products[0].node].clone();
    for (at, weight) in products[0].weights.iter().enumerate() {
        let parts = products.iter().map(|product| product.weights[at].constant.clone()).collect_vec();
        let axis = if weight.by_column { weight.constant.shape.len() - 1 } else { 0 };
        let key = (parts.iter().map(Arc::as_ptr).collect(), axis);
        let join = || add_constant(graph, &node.name, Constant::joined(parts, axis));
        node.inputs[weight.index] = Some(*joins.entry(key).or_insert_with(join));
    }
    let widths = products.iter().map(|product| product.width).collect_vec();
    for (name, attribute) in &mut node.attributes {
        if name == "N" {
            *attribute = Attribute::Int(widths.iter().sum());
        }
    }
    let whole = graph.add_value(Value { declared_shape: None, ..graph.values[node.outputs[0]?].clone() });
    node.outputs = vec![Some(whole)];
    let sizes = add_constant(graph, &node.name, Tensor::vector(DType::I64, widths).into());
    let split = Node {
        name: node.name.clone(),
        op_type: "Split".into(),
        version: 13,
        inputs: vec![Some(whole), Some(sizes)],
        outputs: products.iter().map(|product| graph.nodes[product.node].outputs[0]).collect(),
        attributes: vec![("axis".into(), Attribute::Int(if node.is_standard("Conv") { 1 } else { -1 }))],
        ..Node::default()
    };
    Some([node, split])
}

fn most_parts(graph: &Graph, product: &Product) -> usize {
    let node = &graph.nodes[product.node];
    let result = node.outputs[0].and_then(|result| graph.values[result].declared_shape.as_deref());
    if node.is_standard("Gemm") && matches!(result, Some([1, _])) {
        MOST_PARTS_FOR_ONE_ROW
    } else {
        MOST_PARTS
    }
}

pub fn merge_products(graph: &mut Graph, rules: &Rules) {
    let mut uses = graph.use_counts();
    let described = (0..graph.nodes.len()).filter_map(|index| describe(graph, index));
    let groups = described.into_group_map().into_values().sorted_by_key(|group| group[0].node).collect_vec();
    let mut replacements = HashMap::new();
    let sizes = groups.iter().map(|group| most_parts(graph, &group[0])).collect_vec();
    let groups =
        groups.iter().zip(sizes).flat_map(|(group, size)| group.chunks(size)).filter(|group| group.len() > 1);
    let matrices = |group: &[Product]| group.iter().map(|product| product.matrix).collect_vec();
    let repeats = groups.clone().map(matrices).counts();
    let mut joins = Joins::new();
    for group in groups {
        // A matrix that is also used in another way would be held twice.
        if group.iter().any(|product| uses[product.matrix] > repeats[&matrices(group)]) {
            continue;
        }
        let Some(nodes) = merged(graph, group, &mut joins) else { continue };
        uses.resize(graph.values.len(), 1);
        if nodes.iter().all(|node| rules.bind_node(graph, node, &uses).is_ok()) {
            replacements.extend(group.iter().map(|product| (product.node, Vec::new())));
            replacements.insert(group[0].node, nodes.into());
        }
    }
    for (index, node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        graph.nodes.extend(replacements.remove(&index).unwrap_or_else(|| vec![node]));
    }
}
