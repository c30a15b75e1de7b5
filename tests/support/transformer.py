"""Checks in every float type, and NumPy references for what the CPU provider has no kernel for."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from support.harness import assert_close, cpu_session, mlx_session, node_model

MS = "com.microsoft"
TOLERANCE = {np.float32: 5e-5, np.float16: 6e-3, ml_dtypes.bfloat16: 5e-2}
each_float = pytest.mark.parametrize("dtype", TOLERANCE, ids=lambda dtype: dtype.__name__)


def i32(values):
    return np.array(values, np.int32)


def is_float(array):
    return array is not None and array.dtype == np.float32


def typed_model(op, inputs, dtype, **node):
    """Some operators do not infer the types of their outputs."""
    model, feed = node_model(op, inputs, **node)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model, feed


def behind_casts(model, dtype, float32_outputs=()):
    """The model with float32 in place of `dtype` at its edges, since NumPy cannot feed bfloat16."""
    graph = model.graph
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = graph.node[0]
    for value in graph.input:
        if value.type.tensor_type.elem_type == code:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
            node.input[list(node.input).index(value.name)] = value.name + "_"
            graph.node.insert(0, helper.make_node("Cast", [value.name], [value.name + "_"], to=code))
    for index, name in enumerate(node.output):
        node.output[index] = name + "_"
        made = TensorProto.FLOAT if index in float32_outputs else code
        graph.value_info.append(helper.make_tensor_value_info(name + "_", made, None))
        graph.output[index].type.tensor_type.elem_type = TensorProto.FLOAT
        graph.node.append(helper.make_node("Cast", [name + "_"], [name], to=TensorProto.FLOAT))
    return model


def check_as(
    device, dtype, op, inputs, *, weights=(), reference=None, defined=None, slack=1, constant=(), **node
):
    """Checks a node whose float32 inputs are rounded to `dtype`, with `weights` given and then constant.

    The answer is that of `reference` in float64, or else the CPU provider's in float32, on the same
    rounded values. `defined` picks from the outputs what the operator specifies.
    """
    float32_outputs = node.pop("float32_outputs", ())
    narrow = [x.astype(dtype) if is_float(x) else x for x in inputs]

    def widened(wide):
        return [y.astype(wide) if is_float(x) else x for x, y in zip(inputs, narrow, strict=True)]

    plain, feed = typed_model(op, widened(np.float32), np.float32, constant=constant, **node)
    if reference:
        want = [np.asarray(one, np.float32) for one in reference(*widened(np.float64))]
    else:
        want = cpu_session(plain).run(None, feed)
    defined = defined or (lambda outputs: outputs)
    for fixed in {tuple(constant), (*constant, *(index for index in weights if index not in constant))}:
        model, given = typed_model(op, narrow, dtype, constant=fixed, **node)
        model = model if dtype == np.float32 else behind_casts(model, dtype, float32_outputs)
        got = mlx_session(model, device).run(None, {name: feed[name] for name in given})
        assert_close(defined(got), defined(want), TOLERANCE[dtype] * slack)


def tables(rows, pairs, base=10000.0):
    """Cosines and sines as exporters make them, from float32 angles."""
    frequencies = (base ** (-np.arange(pairs) / pairs)).astype(np.float32)
    angles = np.arange(rows, dtype=np.float32)[:, None] * frequencies
    return np.cos(angles), np.sin(angles)


def pack(codes, bits):
    """Rows of codes as rows of bytes, low bits first."""
    per_byte = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_byte)])
    shifted = codes.reshape(*codes.shape[:-1], -1, per_byte) << np.arange(0, 8, bits)
    return shifted.sum(-1).astype(np.uint8)


def random_codes(bits, *shape):
    return np.random.default_rng([bits, *shape]).integers(0, 1 << bits, shape)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def by_head(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def attend(q, k, v, mask=0.0):
    """Plain attention by head, with the heads merged again."""
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    y = softmax(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + mask) @ v
    return y.transpose(0, 2, 1, 3).reshape(q.shape[0], q.shape[2], -1)


def causal(queries, keys):
    return np.triu(np.full((queries, keys), -np.inf), keys - queries + 1)
