import math

import numpy as np
import pytest

from support.element_types import SPECIALS, check_floats, some
from support.harness import check_op, check_rejects, counting, f32, i64, mlx_session, node_model, rand

VALUES = np.concatenate([SPECIALS, 3 * rand(19)])
CONTRIB = {"domain": "com.microsoft"}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


# The operator, an old opset of it, attributes, and what it computes with them.
ACTIVATIONS = [
    ("Relu", 7, {}, lambda x: np.maximum(x, 0)),
    ("LeakyRelu", 7, {"alpha": 1.5}, lambda x: np.where(x < 0, 1.5 * x, x)),
    ("ThresholdedRelu", 10, {"alpha": 0.5}, lambda x: np.where(x > 0.5, x, 0)),
    ("Elu", 7, {"alpha": 2.0}, lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    ("Selu", 7, {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * np.where(x > 0, x, 2 * np.expm1(x))),
    ("Celu", 12, {"alpha": 2.0}, lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2))),
    ("Sigmoid", 7, {}, sigmoid),
    ("HardSigmoid", 7, {"alpha": 0.25, "beta": 0.75}, lambda x: np.clip(x / 4 + 0.75, 0, 1)),
    ("Swish", 24, {"alpha": 0.5}, lambda x: x * sigmoid(x / 2)),
    ("HardSwish", 14, {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ("Softsign", 7, {}, lambda x: x / (1 + abs(x))),
    ("Softplus", 7, {}, lambda x: np.logaddexp(x, 0)),
    ("Mish", 18, {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ("Gelu", 20, {}, gelu),
    ("Gelu", 20, {"approximate": "tanh"}, tanh_gelu),
]


@pytest.mark.parametrize(("op", "opset", "attributes", "formula"), ACTIVATIONS)
def test_activation(device, op, opset, attributes, formula):
    check_floats(device, op, [VALUES], formula, opset=28, **attributes)
    for x in (f32(VALUES), f32(-0.75), rand(0, 3)):
        check_op(device, op, [x], opset=opset)


@pytest.mark.parametrize(("op", "attributes"), [(op, attributes) for op, _, attributes, _ in ACTIVATIONS])
def test_an_activation_is_one_gpu_kernel(op, attributes):
    model, feed = node_model(op, [rand(4, dtype=np.float16)], opset=28, **attributes)
    session = mlx_session(model, "cpu_as_gpu")
    with counting() as moved:
        session.run(None, feed)
    assert moved["kernels"] == 1


@pytest.mark.parametrize("x", [f32(VALUES), VALUES, rand(20, dtype=np.uint8), rand(20, dtype=np.int64)])
def test_shrink(device, x):
    check_op(device, "Shrink", [x])
    check_op(device, "Shrink", [x], lambd=1.5, bias=1.25)


def test_rectifiers_of_integers(device):
    x = some(20, dtype=np.int64)
    check_op(device, "Relu", [x], want=[np.maximum(x, 0)])
    check_op(device, "PRelu", [x, i64([3])], want=[np.where(x > 0, x, 3 * x)])


def test_prelu(device):
    check_floats(device, "PRelu", [rand(2, 3, 4), rand(3, 1)], lambda x, slope: np.where(x > 0, x, slope * x))
    check_op(device, "PRelu", [f32(VALUES), f32([0.25])], opset=7)


def test_swiglu(device):
    inputs = [rand(2, 3), rand(2, 3, seed=1)]
    check_floats(device, "SwiGLU", inputs, lambda a, b: a * sigmoid(2 * a) * b, opset=28, alpha=2.0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_and_its_logarithm(device, axis):
    x = 4 * rand(3, 4, 5)
    x[0, 1, 2], x[1, 2] = -np.inf, 10000 + x[1, 2]
    check_floats(device, "Softmax", [x], lambda x: np.exp(log_softmax(x, axis)), axis=axis)
    check_floats(device, "LogSoftmax", [x], lambda x: log_softmax(x, axis), axis=axis)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_normalized_axes_by_opset(device, op, opset):
    for x in (rand(2, 3, 4), rand(2, 0, 3), rand(2, 3, 0)):
        check_op(device, op, [x], opset=opset)
    check_op(device, op, [rand(2, 3, 4).round()], opset=opset, axis=0)
    check_rejects(device, op, [rand(2, 3, 4)], [rand(2)], "out of range", opset=opset, axis=2)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_masked_rows_and_long_half_rows(device, op):
    check_op(device, op, [f32([[1, -np.inf], [-np.inf, -np.inf], [np.nan, 0]])])
    check_op(device, op, [np.zeros((1, 70000), np.float16)], tolerance=1e-6)


def test_contrib_activations(device):
    x = 3 * rand(2, 3, 6)
    bias = rand(6)
    for op, inputs in [("Gelu", [x]), ("QuickGelu", [x]), ("FastGelu", [x]), ("FastGelu", [x, bias])]:
        check_op(device, op, inputs, **CONTRIB)
    check_op(device, "BiasGelu", [rand(0, 6), bias], **CONTRIB)
    check_floats(device, "BiasGelu", [x, bias], lambda x, bias: gelu(x + bias), **CONTRIB)
    check_floats(device, "QuickGelu", [x], lambda x: x * sigmoid(2 * x), alpha=2.0, **CONTRIB)
    check_rejects(device, "BiasGelu", [x, bias], [x, rand(1)], "does not fit", **CONTRIB)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_contrib_operators_without_a_cpu_kernel(device, dtype):
    x = rand(2, 3, 6, dtype=dtype)
    bias = rand(6, dtype=dtype)
    skip = rand(2, 3, 6, dtype=dtype, seed=1)
    total = x.astype(float) + bias
    want = total[..., :3] * gelu(total[..., 3:])
    check_op(device, "BiasSplitGelu", [x, bias], want=[want.astype(dtype)], **CONTRIB)
    check_op(device, "BiasAdd", [x, bias, skip], want=[(total + skip).astype(dtype)], **CONTRIB)
