"""ONNX Runtime's operators on 8-bit tensors. The scales keep results away from ties."""

import platform

import numpy as np
import pytest
from onnx.helper import make_attribute

from support.harness import check, check_op, check_rejects, cpu_session, f32, mlx_session, node_model, rand
from support.quantized import draw

CONTRIB = {"domain": "com.microsoft"}


@pytest.fixture(params=[np.uint8, np.int8])
def dtype(request):
    return request.param


def zero(dtype, offset):
    return dtype(offset + 128 * (dtype == np.uint8))


def operand(dtype, *shape, scale=0.0213, offset=-7):
    return [draw(dtype, *shape, seed=abs(offset)), f32(scale), zero(dtype, offset)]


def result(dtype, scale=0.0371):
    return [f32(scale), zero(dtype, 5)]


@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize(
    ("left", "right"), [((3, 40), (3, 40)), ((2, 1, 5), (4, 1)), ((), (9,)), ((0, 3), (3,))]
)
def test_arithmetic(device, dtype, op, left, right):
    inputs = operand(dtype, *left) + operand(dtype, *right, scale=0.03179, offset=11) + result(dtype)
    check_op(device, op, inputs, **CONTRIB)
    check_op(device, op, inputs[:7], **CONTRIB)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU provider's ties differ by processor")
@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_ties_round_after_the_zero_point_is_added(device, op):
    halves = [np.arange(64, dtype=np.uint8), f32(0.5), np.uint8(0)]
    ones = [np.ones(64, np.uint8), f32(1), np.uint8(0)]
    check_op(device, op, [*halves, *ones, f32(1), np.uint8(1)], **CONTRIB)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [("QLinearSigmoid", {}), ("QLinearLeakyRelu", {}), ("QLinearLeakyRelu", {"alpha": 0.3})],
)
def test_activations(device, dtype, op, attributes):
    x = [np.arange(256).astype(dtype), f32(0.0213), zero(dtype, -7)]
    check_op(device, op, x + result(dtype, 0.00731), **CONTRIB, **attributes)


@pytest.mark.parametrize("attributes", [{"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11, "axis": 1}])
@pytest.mark.parametrize("scale", [1 / 256, 0.0047])
def test_softmax(device, dtype, attributes, scale):
    inputs = [*operand(dtype, 2, 3, 7), f32(scale), zero(dtype, -128)]
    model, feed = node_model("QLinearSoftmax", inputs, constant=range(1, 5), **CONTRIB)
    model.graph.node[0].attribute.extend(make_attribute(*pair) for pair in attributes.items())
    check(model, device, feed)


@pytest.mark.parametrize("axis", [1, -2])
def test_concat(device, dtype, axis):
    same = [draw(dtype, 2, 1, 4), *result(dtype)]
    parts = operand(dtype, 2, 3, 4) + same + operand(dtype, 2, 5, 4, scale=0.0877, offset=30)
    check_op(device, "QLinearConcat", result(dtype) + parts, axis=axis, **CONTRIB)


def test_where(device, dtype):
    choices = operand(dtype, 3, 1, 5) + operand(dtype, 4, 5, scale=0.0877, offset=30)
    check_op(device, "QLinearWhere", [rand(4, 1, dtype=bool), *choices, *result(dtype)], **CONTRIB)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 9), {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}),
        ((1, 4, 6, 5), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
        ((1, 6, 6, 6), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ((1, 6, 6, 6), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}),
        ((1, 4, 4, 3, 4), {"kernel_shape": [2, 2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_average_pool(device, dtype, channels_last, shape, attributes):
    inputs = operand(dtype, *shape) + result(dtype, 0.017377)
    check_op(device, "QLinearAveragePool", inputs, channels_last=channels_last, **CONTRIB, **attributes)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 5, 7, 7)])
def test_global_average_pool(device, dtype, channels_last, shape):
    inputs = operand(dtype, *shape) + result(dtype, 0.00731)
    check_op(device, "QLinearGlobalAveragePool", inputs, channels_last=channels_last, **CONTRIB)


@pytest.mark.parametrize(("axes", "keepdims"), [([1], 1), ([0, -1], 0)])
def test_reduce_mean(device, dtype, axes, keepdims):
    inputs = x, x_scale, x_zero, y_scale, y_zero = operand(dtype, 3, 5, 7) + result(dtype)
    mean = ((x.astype(np.float64) - x_zero) * x_scale).mean(tuple(axes), keepdims=bool(keepdims))
    want = (np.round(mean / y_scale) + y_zero).astype(dtype)
    check_op(device, "QLinearReduceMean", inputs, want=[want], axes=axes, keepdims=keepdims, **CONTRIB)


def test_max_pool_with_channels_last(device, dtype):
    attributes = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    check_op(device, "NhwcMaxPool", [draw(dtype, 2, 7, 6, 3)], **CONTRIB, **attributes)


def test_more_than_one_scale_is_an_error(device):
    good = operand(np.uint8, 4) + result(np.uint8)
    bad = [good[0], f32([1, 2, 3, 4]), *good[2:]]
    check_rejects(device, "QLinearSigmoid", good, bad, "is not one value", **CONTRIB)


def test_a_softmax_of_more_rows_than_one_piece_takes(device):
    inputs = [*operand(np.uint8, 1201, 500), f32(1 / 256), np.uint8(0)]
    model, feed = node_model("QLinearSoftmax", inputs, constant=range(1, 5), **CONTRIB)
    model.graph.node[0].attribute.append(make_attribute("opset", 13))
    (got,) = mlx_session(model, device).run(None, feed)
    (want,) = cpu_session(model).run(None, feed)
    assert np.abs(got.astype(int) - want).max() <= 1
    assert (got != want).mean() < 1e-4
