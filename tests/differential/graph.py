"""A graph under construction, in which every value is known for every feed.

The CPU provider evaluates each node as it is added, so a recipe needs no formula of its own, and one
that draws an invalid node is simply rejected.

Float noise is kept out by design. Inputs are small multiples of a half, on which sums and products
are exact in any order. A value that an operator rounds, or that outgrows `is_small`, is only ever
moved afterwards, so no comparison, floor or index sees it.
"""

import functools
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

# The first two feeds share their shapes.
FEEDS = range(3)


class Rejected(Exception):
    """The recipe does not fit the values that it drew."""


def require(condition):
    if not condition:
        raise Rejected


@dataclass(eq=False)
class Value:
    name: str
    arrays: list
    exact: bool = True
    constant: bool = False
    # "static", "symbolic" or "unknown": how much of its shape is declared, if it is an input.
    declared: str = "unknown"

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shapes(self):
        return [array.shape for array in self.arrays]

    def info(self, declared="unknown"):
        dims = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]
        shape = {"static": dims, "symbolic": [None] * self.rank, "unknown": None}[declared]
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


@dataclass
class Body:
    proto: onnx.GraphProto
    nodes: list
    captured: list


@dataclass(eq=False)
class Node:
    op: str
    inputs: list
    attributes: dict
    outputs: list = field(default_factory=list)
    bodies: list = field(default_factory=list)

    def reads(self):
        return [value for value in self.inputs if value] + [v for body in self.bodies for v in body.captured]

    def has_float64(self):
        inner = (node for body in self.bodies for node in body.nodes)
        return any(v.dtype == np.float64 for v in self.reads() + self.outputs) or any(
            map(Node.has_float64, inner)
        )

    def proto(self):
        inputs, outputs = (
            [value.name if value else "" for value in part] for part in (self.inputs, self.outputs)
        )
        return helper.make_node(self.op, inputs, outputs, **self.attributes)


def live(nodes, outputs):
    """The nodes that `outputs` need, and the values that those read from outside."""
    kept = []
    needed = dict.fromkeys(outputs)
    for node in reversed(nodes):
        if any(value in needed for value in node.outputs):
            kept.insert(0, node)
            needed = {value: None for value in (*needed, *node.reads()) if value not in node.outputs}
    return kept, list(needed)


def graph_proto(name, nodes, inputs, outputs, constants=()):
    weights = [numpy_helper.from_array(value.arrays[0], value.name) for value in constants]
    return helper.make_graph([node.proto() for node in nodes], name, inputs, outputs, weights)


def model_proto(graph, opset):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def _session(node, inputs, count, opset):
    node.output.extend(f"result{index}" for index in range(count))
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = model_proto(helper.make_graph([node], "node", inputs, outputs), opset)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:
        return None


@functools.lru_cache(4096)
def _plain_session(op, dtypes, attributes, count, opset):
    names = ["" if dtype is None else str(index) for index, dtype in enumerate(dtypes)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip(names, dtypes, strict=True)
        if name
    ]
    return _session(helper.make_node(op, names, [], **dict(attributes)), inputs, count, opset)


def evaluate(node, count, opset):
    """Each output's arrays, from the CPU provider."""
    if any(isinstance(value, onnx.GraphProto | onnx.TensorProto) for value in node.attributes.values()):
        named = {value.name: value for value in node.reads()}
        session = _session(node.proto(), [value.info() for value in named.values()], count, opset)
    else:
        named = {str(index): value for index, value in enumerate(node.inputs) if value}
        dtypes = tuple(value.dtype if value else None for value in node.inputs)
        attributes = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in node.attributes.items())
        session = _plain_session(node.op, dtypes, attributes, count, opset)
    require(session)
    try:
        runs = [session.run(None, {name: value.arrays[at] for name, value in named.items()}) for at in FEEDS]
    except Exception as error:
        raise Rejected from error
    return [list(arrays) for arrays in zip(*runs, strict=True)]


def is_small(value):
    """Whether sums and products of such values stay exact, in their own type or in float32."""
    elements = np.concatenate([array.ravel() for array in value.arrays]).astype(np.float64)
    most, steps = (8, 2) if value.dtype == np.float16 else (64, 4)
    return bool((np.abs(elements) <= most).all() and (elements * steps % 1 == 0).all())


class Graph:
    def __init__(self, random, opset, dtypes, outer=None):
        self.random = random
        self.opset = opset
        self.dtypes = dtypes
        self.outer = outer
        self.numbers = outer.numbers if outer else np.random.default_rng(random.getrandbits(64))
        self.names = outer.names if outer else (f"v{index}" for index in range(1 << 30))
        self.depth = outer.depth + 1 if outer else 0
        # A body that runs again sees values that nobody looked at, so it may not round at all.
        self.repeats = bool(outer and outer.repeats)
        self.nodes = []
        # What recipes draw their main operands from.
        self.pool = list(outer.pool) if outer else []

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *options):
        return self.random.choice(options)

    def given(self, arrays, constant=0.5):
        """A graph input, or by chance a constant if it is the same in every feed."""
        arrays = [np.array(array, order="C") for array in arrays]
        same = len({(array.shape, array.tobytes()) for array in arrays}) == 1
        declared = self.one_of("static", "symbolic", "unknown")
        return Value(next(self.names), arrays, constant=same and self.chance(constant), declared=declared)

    def add(self, op, *inputs, outputs=1, moves=False, rounds=False, **attributes):
        """Adds a node. Only one that just `moves` elements may read values that are not exact."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        bodies = {name: body for name, body in attributes.items() if isinstance(body, Body)}
        attributes.update({name: body.proto for name, body in bodies.items()})
        node = Node(op, list(inputs), attributes, bodies=list(bodies.values()))
        exact = all(value.exact for value in node.reads())
        require((exact or moves) and not (rounds and self.repeats))
        for arrays in evaluate(node, outputs, self.opset):
            require(all(array.ndim == arrays[0].ndim <= 6 and array.size <= 3000 for array in arrays))
            value = Value(next(self.names), arrays)
            value.exact = exact and (moves or (not (rounds and value.dtype.kind == "f") and is_small(value)))
            require(value.exact or (not self.repeats and all(np.isfinite(array).all() for array in arrays)))
            node.outputs.append(value)
        self.nodes.append(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def attempt(self, recipe):
        """Adds a recipe's nodes, or nothing."""
        count = len(self.nodes)
        try:
            made = recipe(self)
        except Rejected:
            del self.nodes[count:]
            return False
        self.pool.extend(made if isinstance(made, list) else [made])
        return True
