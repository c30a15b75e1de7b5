//! Copies the host's graphs into our own.

use std::collections::{HashMap, HashSet};
use std::ffi::c_char;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use anyhow::{Context, Result};
use ort_sys::{
    OrtGraph, OrtNode, OrtOpAttr, OrtOpAttrType, OrtOptionalTypeInfo, OrtSequenceTypeInfo,
    OrtTensorTypeAndShapeInfo, OrtTypeInfo, OrtValue, OrtValueInfo,
};

use super::api::{api, text};
use super::context::{copy_of, element_type};
use super::{Offer, initializer};
use crate::ir::{Attribute, Body, Constant, DType, Graph, Node, Shape, Tensor, Value, ValueId};

/// Imports the graphs of one callback. Their constants can be read until it is dropped.
#[derive(Default)]
pub(super) struct Importer {
    callback: Arc<()>,
    /// By name, so that partitions share them.
    constants: HashMap<String, Arc<Constant>>,
}

/// One graph in the making.
struct Scope<'a> {
    importer: &'a mut Importer,
    handle: *const OrtGraph,
    graph: Graph,
    ids: HashMap<String, ValueId>,
}

macro_rules! get_text {
    ($function:ident($object:expr)) => {
        get!($function($object) -> null::<c_char>()).map(text)
    };
}

impl Importer {
    fn scope(&mut self, handle: *const OrtGraph) -> Scope<'_> {
        Scope { importer: self, handle, graph: Graph::default(), ids: HashMap::new() }
    }

    /// Also returns the host's handle for each node.
    pub fn offer(&mut self, graph: *const OrtGraph) -> Result<(Offer, Vec<*const OrtNode>)> {
        let mut scope = self.scope(graph);
        let nodes = scope.add_nodes()?;
        scope.graph.outputs = scope.values(&list!(Graph_GetNumOutputs, Graph_GetOutputs, graph)?)?;
        let taken = nodes
            .iter()
            .map(|&node| Ok(!get_text!(Node_GetEpName(node))?.is_empty()))
            .collect::<Result<_>>()?;
        let offered = scope.graph;

        let parent_node = get!(Graph_GetParentNode(graph) -> null::<OrtNode>())?;
        let mut parent = None;
        if !parent_node.is_null() {
            let mut outer = Self { callback: self.callback.clone(), constants: HashMap::new() };
            let mut scope = outer.scope(graph);
            scope.add_node(parent_node)?;
            scope.graph.outputs = scope.graph.nodes[0].writes().collect();
            // A node that gives the model a sequence will be refused, so its body stands alone.
            let mut gives_a_container = false;
            for info in list!(Node_GetNumOutputs, Node_GetOutputs, parent_node)? {
                if !info.is_null() && get!(ValueInfo_IsGraphOutput(info) -> false)? {
                    let value = scope.value(info)?;
                    gives_a_container |= scope.graph.values[value].contains.is_some();
                }
            }
            parent = (!gives_a_container).then_some(scope.graph);
        }
        Ok((Offer { graph: offered, taken, parent }, nodes))
    }

    /// Inputs and outputs follow the fused node's order, as each run's do.
    pub fn partition(&mut self, graph: *const OrtGraph, fused: *const OrtNode) -> Result<Graph> {
        let mut scope = self.scope(graph);
        scope.add_nodes()?;
        scope.graph.inputs = scope.values(&list!(Node_GetNumInputs, Node_GetInputs, fused)?)?;
        scope.graph.outputs = scope.values(&list!(Node_GetNumOutputs, Node_GetOutputs, fused)?)?;
        Ok(scope.graph)
    }
}

impl Scope<'_> {
    fn value(&mut self, info: *const OrtValueInfo) -> Result<ValueId> {
        let name = get_text!(GetValueInfoName(info))?;
        if let Some(&id) = self.ids.get(&name) {
            return Ok(id);
        }
        // The host fails this call for a value whose type it could not infer.
        let type_info = get!(GetValueInfoTypeInfo(info) -> null::<OrtTypeInfo>()).unwrap_or(null());
        let (dtype, declared) = tensor_type(type_info)?;
        let contains = contained_type(type_info)?;
        let mut constant = None;
        if let Some(dtype) = dtype
            && get!(ValueInfo_IsConstantInitializer(info) -> false)?
        {
            if !self.importer.constants.contains_key(&name) {
                let callback = Arc::downgrade(&self.importer.callback);
                let new = initializer::constant(self.handle, info, dtype, declared.clone(), callback);
                self.importer
                    .constants
                    .insert(name.clone(), Arc::new(new.with_context(|| format!("weight {name:?}"))?));
            }
            constant = self.importer.constants.get(&name).cloned();
        }
        Ok(self.add_value(Value { name, dtype, contains, constant, declared_shape: declared }))
    }

    fn add_value(&mut self, value: Value) -> ValueId {
        self.ids.insert(value.name.clone(), self.graph.values.len());
        self.graph.add_value(value)
    }

    fn values(&mut self, infos: &[*const OrtValueInfo]) -> Result<Vec<ValueId>> {
        infos.iter().map(|&info| self.value(info)).collect()
    }

    fn optional_values(&mut self, infos: &[*const OrtValueInfo]) -> Result<Vec<Option<ValueId>>> {
        infos.iter().map(|&info| (!info.is_null()).then(|| self.value(info)).transpose()).collect()
    }

    fn add_nodes(&mut self) -> Result<Vec<*const OrtNode>> {
        let nodes = list!(Graph_GetNumNodes, Graph_GetNodes, self.handle)?;
        nodes.iter().try_for_each(|&node| self.add_node(node))?;
        Ok(nodes)
    }

    fn add_node(&mut self, handle: *const OrtNode) -> Result<()> {
        let domain = get_text!(Node_GetDomain(handle))?;
        let mut node = Node {
            name: get_text!(Node_GetName(handle))?,
            domain: if domain == "ai.onnx" { String::new() } else { domain },
            op_type: get_text!(Node_GetOperatorType(handle))?,
            version: get!(Node_GetSinceVersion(handle) -> 0i32)?.try_into().unwrap_or(0),
            inputs: self.optional_values(&list!(Node_GetNumInputs, Node_GetInputs, handle)?)?,
            outputs: self.optional_values(&list!(Node_GetNumOutputs, Node_GetOutputs, handle)?)?,
            ..Node::default()
        };
        if node.name.is_empty() {
            let first_output = node.writes().next();
            node.name = first_output.map(|output| self.graph.values[output].name.clone()).unwrap_or_default();
        }
        for attribute in list!(Node_GetNumAttributes, Node_GetAttributes, handle)? {
            if let Some(value) = read_attribute(attribute) {
                node.attributes.push((get_text!(OpAttr_GetName(attribute))?, value));
            }
        }
        let count = get!(Node_GetNumSubgraphs(handle) -> 0usize)?;
        if count > 0 {
            let visible = self.values(&list!(Node_GetNumImplicitInputs, Node_GetImplicitInputs, handle)?)?;
            let mut bodies = vec![null(); count];
            let mut names = vec![null(); count];
            ort!(Node_GetSubgraphs(handle, bodies.as_mut_ptr(), count, names.as_mut_ptr()))?;
            for (body, name) in bodies.into_iter().zip(names) {
                node.attributes.push((text(name), Attribute::Body(Arc::new(self.body(body, &visible)?))));
            }
        }
        self.graph.nodes.push(node);
        Ok(())
    }

    /// `visible` are the values of this graph that the body's node says its bodies use.
    fn body(&mut self, handle: *const OrtGraph, visible: &[ValueId]) -> Result<Body> {
        let inputs = list!(Graph_GetNumInputs, Graph_GetInputs, handle)?;
        let mut defined =
            [inputs.clone(), list!(Graph_GetNumInitializers, Graph_GetInitializers, handle)?].concat();
        let outputs = list!(Graph_GetNumOutputs, Graph_GetOutputs, handle)?;
        let mut read = outputs.clone();
        for node in list!(Graph_GetNumNodes, Graph_GetNodes, handle)? {
            read.extend(list!(Node_GetNumInputs, Node_GetInputs, node)?);
            read.extend(list!(Node_GetNumImplicitInputs, Node_GetImplicitInputs, node)?);
            defined.extend(list!(Node_GetNumOutputs, Node_GetOutputs, node)?);
        }
        // The parent of an offered body does not know its graph's weights, but its bodies do.
        let mut variable_names = HashSet::new();
        for info in read.into_iter().filter(|info| !info.is_null()) {
            if !get!(ValueInfo_IsConstantInitializer(info) -> false)? {
                variable_names.insert(get_text!(GetValueInfoName(info))?);
            }
        }
        let own_names =
            defined.into_iter().filter(|info| !info.is_null()).map(|info| get_text!(GetValueInfoName(info)));
        let own_names: HashSet<_> = own_names.collect::<Result<_>>()?;

        // Sibling bodies may give different weights the same name.
        let mut importer = Importer { callback: self.importer.callback.clone(), constants: HashMap::new() };
        let mut scope = importer.scope(handle);
        scope.graph.inputs = scope.values(&inputs)?;
        let mut captures = Vec::new();
        for &outer in visible {
            let value = &self.graph.values[outer];
            let is_needed = value.constant.is_some() || variable_names.contains(&value.name);
            if is_needed && !own_names.contains(&value.name) {
                let inner = scope.add_value(value.clone());
                if value.constant.is_none() {
                    scope.graph.inputs.push(inner);
                    captures.push(outer);
                }
            }
        }
        scope.add_nodes()?;
        scope.graph.outputs = scope.values(&outputs)?;
        Ok(Body { graph: scope.graph, captures })
    }
}

/// The element type if the value is a numeric tensor, and its shape if the graph states one.
fn tensor_type(type_info: *const OrtTypeInfo) -> Result<(Option<DType>, Option<Shape>)> {
    const TENSOR: i32 = ort_sys::ONNXType::ONNX_TYPE_TENSOR as i32;
    if type_info.is_null() || get!(GetOnnxTypeFromTypeInfo(type_info) -> 0i32)? != TENSOR {
        return Ok((None, None));
    }
    let tensor = get!(CastTypeInfoToTensorInfo(type_info) -> null::<OrtTensorTypeAndShapeInfo>())?;
    let mut dims = Shape::from_elem(0, get!(GetDimensionsCount(tensor) -> 0usize)?);
    ort!(GetDimensions(tensor, dims.as_mut_ptr(), dims.len()))?;
    // SAFETY: the description lives as long as the graph.
    let has_shape = unsafe { (api().TensorTypeAndShape_HasShape)(tensor) };
    Ok((element_type(get!(GetTensorElementType(tensor) -> 0i32)?), has_shape.then_some(dims)))
}

/// The element type if the value is a sequence or an optional of numeric tensors.
fn contained_type(type_info: *const OrtTypeInfo) -> Result<Option<DType>> {
    const SEQUENCE: i32 = ort_sys::ONNXType::ONNX_TYPE_SEQUENCE as i32;
    const OPTIONAL: i32 = ort_sys::ONNXType::ONNX_TYPE_OPTIONAL as i32;
    if type_info.is_null() {
        return Ok(None);
    }
    let inner = match get!(GetOnnxTypeFromTypeInfo(type_info) -> 0i32)? {
        SEQUENCE => {
            let sequence = get!(CastTypeInfoToSequenceTypeInfo(type_info) -> null::<OrtSequenceTypeInfo>())?;
            get!(GetSequenceElementType(sequence) -> null_mut::<OrtTypeInfo>())?
        }
        OPTIONAL => {
            let optional = get!(CastTypeInfoToOptionalTypeInfo(type_info) -> null::<OrtOptionalTypeInfo>())?;
            get!(GetOptionalContainedTypeInfo(optional) -> null_mut::<OrtTypeInfo>())?
        }
        _ => return Ok(None),
    };
    // SAFETY: both calls give a copy, which is released after its last use.
    scopeguard::defer!(unsafe { (api().ReleaseTypeInfo)(inner) });
    Ok(tensor_type(inner)?.0.or(contained_type(inner)?))
}

/// Most attributes fit in this many, and are read without an error, which may capture a slow backtrace.
const USUAL_ATTRIBUTE_WORDS: usize = 16;

/// `None` for a graph, which is listed apart.
fn read_attribute(attribute: *const OrtOpAttr) -> Option<Attribute> {
    use OrtOpAttrType::*;
    const KINDS: [OrtOpAttrType; 8] = [
        ORT_OP_ATTR_INT,
        ORT_OP_ATTR_INTS,
        ORT_OP_ATTR_FLOAT,
        ORT_OP_ATTR_FLOATS,
        ORT_OP_ATTR_STRING,
        ORT_OP_ATTR_STRINGS,
        ORT_OP_ATTR_GRAPH,
        ORT_OP_ATTR_TENSOR,
    ];
    // The kind is read as an integer, since a newer host may have some that the enum lacks.
    let code = get!(OpAttr_GetType(attribute) -> 0i32).unwrap_or(0);
    let kind = KINDS.into_iter().find(|&kind| kind as i32 == code).unwrap_or(ORT_OP_ATTR_UNDEFINED);
    let bytes = || -> Result<Vec<u8>> {
        let mut size = 0;
        let mut words = vec![0u64; USUAL_ATTRIBUTE_WORDS];
        // With too small a buffer, the call fails and reports the size that it needs.
        if ort!(ReadOpAttr(attribute, kind, words.as_mut_ptr().cast(), 8 * words.len(), &mut size)).is_err() {
            words.resize(size.div_ceil(8), 0);
            ort!(ReadOpAttr(attribute, kind, words.as_mut_ptr().cast(), size, &mut size))?;
        }
        Ok(words.into_iter().flat_map(u64::to_ne_bytes).take(size).collect())
    };
    let ints = || {
        bytes()
            .map(|bytes| bytes.as_chunks().0.iter().map(|&word| i64::from_ne_bytes(word)).collect::<Vec<_>>())
    };
    let floats = || {
        bytes()
            .map(|bytes| bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect::<Vec<_>>())
    };
    let string = || bytes().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let read = match kind {
        ORT_OP_ATTR_GRAPH => return None,
        ORT_OP_ATTR_INT => ints().map(|ints| Attribute::Int(ints[0])),
        ORT_OP_ATTR_INTS => ints().map(Attribute::Ints),
        ORT_OP_ATTR_FLOAT => floats().map(|floats| Attribute::Float(floats[0])),
        ORT_OP_ATTR_FLOATS => floats().map(Attribute::Floats),
        ORT_OP_ATTR_STRING => string().map(Attribute::String),
        ORT_OP_ATTR_STRINGS => {
            string().map(|all| Attribute::Strings(all.split_terminator('\0').map(Into::into).collect()))
        }
        ORT_OP_ATTR_TENSOR => read_tensor(attribute).map(Attribute::Tensor),
        ORT_OP_ATTR_UNDEFINED => Ok(Attribute::Other),
    };
    Some(read.unwrap_or(Attribute::Other))
}

fn read_tensor(attribute: *const OrtOpAttr) -> Result<Tensor> {
    let value = get!(OpAttr_GetTensorAttributeAsOrtValue(attribute) -> null_mut::<OrtValue>())?;
    // SAFETY: the value is ours, and is released only after its bytes are copied.
    let copy = unsafe { copy_of(value) };
    // SAFETY: as above.
    unsafe { (api().ReleaseValue)(value) };
    copy
}
