"""Broken models from a seed: a valid case with absurd attributes, shapes or operand values."""

import copy
import functools
import random
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

from support.harness import f32, i64, node_model, rand

INTEGERS = [
    0,
    0,
    1,
    2,
    3,
    7,
    -1,
    -1,
    -2,
    -9,
    2**16,
    2**31 - 1,
    2**31,
    -(2**31),
    2**32,
    2**62,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -1.0, 1e-30, 1e9, 1e30, -1e30, np.inf, -np.inf, np.nan]


def contrib_cases():
    """ONNX Runtime's own operators, of which the standard has no cases."""
    codes = functools.partial(rand, dtype=np.uint8)
    lengths = np.array([2], np.int32)
    x = rand(1, 3, 32)
    vector = rand(32)
    past = rand(1, 2, 4, 16)
    blocks = {"K": 32, "N": 4, "bits": 4, "block_size": 32}
    heads = {"num_heads": 2}
    cases = [
        ("MatMulNBits", [x, codes(4, 1, 16), rand(4), codes(4), None, rand(4)], blocks),
        ("GatherBlockQuantized", [codes(4, 32), i64([1, 3]), rand(4, 2), codes(4, 1)], {"block_size": 32}),
        ("MatMulIntegerToFloat", [codes(3, 8), codes(8, 4), f32(1), rand(4), codes(), codes(4), rand(4)], {}),
        ("DynamicQuantizeMatMul", [x, codes(32, 4), rand(4), codes(4), rand(4)], {}),
        (
            "GroupQueryAttention",
            [x, x, x, past, past, lengths, lengths + 1, rand(8, 8), rand(8, 8)],
            {"kv_num_heads": 2, "do_rotary": 1, "local_window_size": 2, "outputs": 3, **heads},
        ),
        (
            "MultiHeadAttention",
            [x, x, x, rand(96), None, rand(1, 2, 3, 7), past, past],
            {"outputs": 3, **heads},
        ),
        ("Attention", [x, rand(32, 96), rand(96), lengths], {"unidirectional": 0, **heads}),
        (
            "RotaryEmbedding",
            [x, i64([[0, 1, 2]]), rand(8, 8), rand(8, 8)],
            {"rotary_embedding_dim": 16, **heads},
        ),
        ("MoE", [rand(3, 32), rand(3, 2), rand(2, 8, 32), None, rand(2, 32, 8)], {"k": 1}),
        (
            "QMoE",
            [rand(3, 32), rand(3, 2), codes(2, 64, 16), rand(2, 64), None, codes(2, 32, 16), rand(2, 32)],
            {"k": 1, "expert_weight_bits": 4, "activation_type": "swiglu", "swiglu_fusion": 1},
        ),
        ("SkipLayerNormalization", [x, x, vector, vector, vector], {"epsilon": 1e-5}),
        ("SkipSimplifiedLayerNormalization", [x, x, vector], {"epsilon": 1e-5}),
        (
            "EmbedLayerNormalization",
            [lengths[None], None, rand(4, 32), rand(4, 32), None, vector, vector],
            {"outputs": 2},
        ),
        ("BiasGelu", [x, vector], {}),
        ("FusedMatMul", [x, x], {"transA": 0, "transB": 1, "transBatchA": 0, "alpha": 2.0}),
    ]
    return [node_model(op, inputs, domain="com.microsoft", **attributes) for op, inputs, attributes in cases]


@functools.cache
def originals():
    """Lists of valid models with their feeds, one list for each operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    by_operator = defaultdict(list)
    for case in cases:
        graph = case.model.graph
        inputs = case.data_sets[0][0]
        if len(graph.node) == 1 and all(
            isinstance(a, np.ndarray | np.generic) and a.dtype.kind in "biuf" for a in inputs
        ):
            feed = {value.name: np.asarray(array) for value, array in zip(graph.input, inputs, strict=False)}
            by_operator[graph.node[0].op_type].append((case.model, feed))
    # Operators with more to break are drawn more often.
    lists = [*by_operator.values(), *([case] for case in contrib_cases())]
    return lists, [
        max(len(m.graph.node[0].attribute) + len(feed) for m, feed in cases) or 1 for cases in lists
    ]


def break_attribute(draws, node, feed):
    known = {attribute.name: attribute.type for attribute in node.attribute}
    if onnx.defs.has(node.op_type, node.domain):
        schema = onnx.defs.get_schema(node.op_type, node.domain)
        known |= {name: int(attribute.type) for name, attribute in schema.attributes.items()}
    if not known:
        return break_shape(draws, node, feed)
    name = draws.choice(sorted(known))
    attribute = next((one for one in node.attribute if one.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=known[name])
    if attribute.type == AttributeProto.INT:
        attribute.i = draws.choice(INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = draws.choice(FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = draws.choice([b"", b"%s%n", attribute.s[1:], attribute.s * 2, attribute.s[::-1]])
    elif attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
        values, absurd = (
            (attribute.ints, INTEGERS)
            if attribute.type == AttributeProto.INTS
            else (attribute.floats, FLOATS)
        )
        values.extend([] if values else [1] * draws.choice([1, 2, 2, 4]))
        at = draws.randrange(len(values))
        value = draws.choice(absurd)
        values[at : at + 1] = draws.choice([[value]] * 4 + [[], [values[at]] * 2])
        if draws.random() < 0.2:
            values[:] = [value] * len(values)


def break_shape(draws, node, feed):
    if not feed:
        return
    name = draws.choice(sorted(feed))
    dims = list(feed[name].shape)
    at = draws.randrange(len(dims) or 1)
    dim = dims[at] if dims else 1
    if draws.random() < 0.3:
        # The same change in every operand keeps them consistent.
        new = draws.choice([0, 0, 1])
        for other, array in feed.items():
            feed[other] = np.resize(array, [new if size == dim else size for size in array.shape])
        return
    dims[at : at + 1] = draws.choice([[], [0], [0], [1], [dim + 1], [max(dim - 1, 0)], [dim, 1], [2, dim]])
    feed[name] = np.resize(feed[name], draws.choice([dims] * 9 + [[]]))


def break_value(draws, node, feed):
    names = [name for name, a in sorted(feed.items()) if a.size and (a.dtype.kind in "iu" or a.size <= 8)]
    if not names:
        return break_attribute(draws, node, feed)
    array = feed[name := draws.choice(names)].copy()
    with np.errstate(all="ignore"):
        value = np.array(draws.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)).astype(array.dtype)
    array.flat[draws.choice([draws.randrange(array.size)] * 3 + [slice(None)])] = value
    feed[name] = array


def mutant(seed):
    """A model and its feed. Shapes are not declared, so that shape inference stops little."""
    draws = random.Random(seed)
    original, feed = draws.choice(draws.choices(*originals())[0])
    model = copy.deepcopy(original)
    feed = dict(feed)
    graph = model.graph
    for _ in range(draws.choice([1, 1, 2, 3])):
        draws.choice([break_attribute, break_shape, break_value])(draws, graph.node[0], feed)
    for value in (*graph.input, *graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    if draws.random() < 0.4:
        model.ir_version = max(model.ir_version, 4)
        graph.initializer.extend(numpy_helper.from_array(feed.pop(v.name), v.name) for v in graph.input[1:])
        del graph.input[1:]
    return model, feed
