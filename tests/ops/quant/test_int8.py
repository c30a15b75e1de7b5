"""Products of 8-bit integers, which must be exact.

The CPU provider's uint8 by int8 kernels saturate on some processors, so sums are checked against NumPy,
and the rest against the CPU provider with weights too small to saturate.
"""

import numpy as np
import pytest

import ort_mlx
from support.harness import (
    check_op,
    check_rejects,
    counting,
    f32,
    mlx_session,
    node_model,
    open_session,
    placement,
    rand,
)
from support.quantized import draw

PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]


def scales(*shape):
    return f32(np.abs(rand(*shape)) / 200 + 0.002)


def product(a, b, a_zero=0, b_zero=0):
    return ((a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)).astype(np.int32)


@pytest.mark.parametrize(("left", "right"), [*PAIRS, (np.int8, np.uint8)])
@pytest.mark.parametrize("terms", [0, 1, 257, 1100])
def test_matmul_integer(device, left, right, terms):
    a = draw(left, 2, 3, terms)
    b = draw(right, terms, 5)
    a_zero = draw(left)
    b_zero = draw(right, 5)
    check_op(device, "MatMulInteger", [a, b], want=[product(a, b)])
    check_op(device, "MatMulInteger", [a, b, a_zero, b_zero], want=[product(a, b, a_zero, b_zero)])


@pytest.mark.parametrize(
    ("a", "a_zero", "b", "b_zero"),
    [
        (np.uint8(255), 0, np.uint8(255), 0),
        (np.int8(127), -128, np.int8(-128), 127),
        (np.uint8(255), 0, np.int8(127), 0),
        (np.uint8(255), 128, np.int8(-127), 0),
    ],
)
@pytest.mark.parametrize("terms", [256, 511, 4096, 4097, 32767, 40001])
def test_sums_of_extreme_values_stay_exact(device, a, a_zero, b, b_zero, terms):
    inputs = [np.full((2, terms), a), np.full((terms, 2), b), a.dtype.type(a_zero), b.dtype.type(b_zero)]
    check_op(device, "MatMulInteger", inputs, want=[product(*inputs)])


@pytest.mark.parametrize(
    ("left", "right"),
    [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (5, 4, 2)), ((0, 4), (4, 2))],
)
def test_matmul_integer_shapes(device, left, right):
    inputs = [draw(np.uint8, *left), draw(np.uint8, *right), draw(np.uint8, 1), draw(np.uint8, 1, seed=1)]
    check_op(device, "MatMulInteger", inputs, want=[product(*inputs)])


def test_zero_points_for_each_row_and_each_batch(device):
    a, b, rows, columns = (draw(np.uint8, *shape) for shape in [(3, 4), (2, 4, 5), (3,), (2, 1, 5)])
    check_op(device, "MatMulInteger", [a, b, rows, columns], want=[product(a, b, rows[:, None], columns)])


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize("columns", [(), (1,), (6,)])
@pytest.mark.parametrize("opset", [10, 21])
def test_qlinear_matmul(device, left, right, columns, opset):
    b = [draw(right, 300, 6) // 2, scales(*columns), draw(right, *columns) // 4]
    inputs = [draw(left, 2, 7, 300), f32(0.02), draw(left), *b, f32(0.3), draw(left, seed=2)]
    check_op(device, "QLinearMatMul", inputs, opset=opset)


CONVOLUTIONS = [
    ((2, 3, 7, 6), (4, 3, 3, 2), {"pads": [1, 0, 2, 1]}),
    ((1, 64, 5, 5), (32, 64, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
    ((1, 4, 6, 6), (6, 2, 2, 2), {"group": 2, "dilations": [2, 1]}),
    ((2, 4, 6, 6), (8, 1, 3, 3), {"group": 4, "pads": [1, 1, 1, 1]}),
    ((1, 8, 4, 4), (5, 8, 1, 1), {}),
    ((2, 2, 600), (2, 1, 520), {"group": 2, "auto_pad": "SAME_LOWER"}),
    ((1, 2, 4, 4, 4), (2, 1, 2, 2, 2), {"group": 2, "strides": [2, 1, 2]}),
    ((0, 3, 5, 5), (4, 3, 3, 3), {}),
]


@pytest.mark.parametrize(("shape", "kernel", "attributes"), CONVOLUTIONS)
def test_conv_integer(device, shape, kernel, attributes):
    inputs = [draw(np.uint8, *shape), draw(np.uint8, *kernel), np.uint8(7), np.uint8(250)]
    check_op(device, "ConvInteger", inputs, **attributes)
    check_op(device, "ConvInteger", inputs[:2], **attributes)


def test_conv_integer_with_a_zero_point_for_each_output(device):
    x = draw(np.int8, 1, 6, 5)
    w = draw(np.int8, 4, 3, 1)
    zero = draw(np.int8, 4)
    groups = [product(w[2 * g :][:2, :, 0], x[0, 3 * g :][:3], zero[2 * g :][:2, None], -3) for g in (0, 1)]
    check_op(device, "ConvInteger", [x, w, np.int8(-3), zero], group=2, want=[np.concatenate(groups)[None]])


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(("shape", "kernel", "attributes"), CONVOLUTIONS)
def test_qlinear_conv(device, left, right, shape, kernel, attributes):
    outputs = kernel[0]
    w = [draw(right, *kernel) // 2, scales(outputs), np.full(outputs, 60 * (right == np.uint8), right)]
    bias = 100 * rand(outputs, dtype=np.int32)
    inputs = [draw(left, *shape), f32(0.02), draw(left), *w, f32(0.05), draw(left, seed=2), bias]
    check_op(device, "QLinearConv", inputs, **attributes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [(1,), (6,)])
@pytest.mark.parametrize("extras", [False, True])
def test_products_that_end_in_floats(device, dtype, columns, extras):
    b = draw(dtype, 300, 6) // 2
    scale = scales(*columns)
    a_zero, b_zero, bias = (draw(np.uint8, 1), draw(dtype, *columns) // 4, rand(6)) if extras else [None] * 3
    node = {"domain": "com.microsoft"}
    check_op(device, "DynamicQuantizeMatMul", [rand(2, 3, 300), b, scale, b_zero, bias], **node)
    inputs = [draw(np.uint8, 2, 3, 300), b, f32([0.01]), scale, a_zero, b_zero, bias]
    check_op(device, "MatMulIntegerToFloat", inputs, **node)


@pytest.mark.parametrize(
    ("op", "good", "bad", "message"),
    [
        ("MatMulInteger", [(3, 4), (4, 5)], [(3, 4), (5, 5)], "cannot multiply"),
        ("MatMulInteger", [(3, 4), (4, 5), (), (5,)], [(3, 4), (4, 5), (), (4,)], "zero point"),
        ("MatMulInteger", [(3, 4), (4, 5), ()], [(3, 4), (4, 5), (0,)], "zero point"),
        ("ConvInteger", [(1, 2, 3), (4, 2, 3)], [(1, 3, 3), (4, 2, 3)], "do not fit"),
        ("ConvInteger", [(1, 2, 3), (4, 2, 3)], [(1, 2, 2), (4, 2, 3)], "does not fit"),
        ("ConvInteger", [(1, 2, 3), (4, 2, 3), ()], [(1, 2, 3), (4, 2, 3), (2,)], "more than one zero point"),
    ],
)
def test_bad_shapes_are_errors(device, op, good, bad, message):
    good, bad = ([draw(np.uint8, *shape) for shape in shapes] for shapes in (good, bad))
    check_rejects(device, op, good, bad, message)


@pytest.mark.parametrize("rows", [(), (1,), (2, 40)])
def test_long_sums_with_constant_weights_are_exact(device, rows):
    inputs = [
        draw(np.uint8, *rows, 3000) | 128,
        draw(np.uint8, 3000, 9) | 128,
        np.uint8(3),
        draw(np.uint8, 9) // 64,
    ]
    check_op(device, "MatMulInteger", inputs, want=[product(*inputs)], constant=[1, 3])


@pytest.mark.parametrize("columns", [(6,), (1, 6)])
@pytest.mark.parametrize("rows", [(), (6,), (2, 3)])
def test_qlinear_matmul_with_every_scale_for_each_column(device, rows, columns):
    a = draw(np.uint8, *rows, 20)
    b = [draw(np.int8, 20, 6), scales(*columns), draw(np.int8, *columns) // 4]
    y = [scales(*columns) * 9 + 0.01, draw(np.uint8, *columns)]
    b_scale, b_zero, y_scale, y_zero = (parameter.ravel() for parameter in [*b[1:], *y])
    steps = np.round(f32(product(a, b[0], 100, b_zero)) * (f32(0.02) * b_scale / y_scale))
    want = np.clip(steps + y_zero, 0, 255).astype(np.uint8)
    check_op(device, "QLinearMatMul", [a, f32(0.02), np.uint8(100), *b, *y], want=[want])


def test_scales_that_do_not_fit_the_columns_are_refused_at_load(device):
    b = [draw(np.uint8, 4, 6), scales(4), draw(np.uint8, 4)]
    inputs = [draw(np.uint8, 3, 4), f32(0.02), np.uint8(1), *b, f32(0.3), np.uint8(2)]
    model, _ = node_model("QLinearMatMul", inputs, constant=range(1, 8))
    assert placement(open_session(model, device=device)) == (0, ["QLinearMatMul"])


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(
    ("flip_a", "flip_b", "columns", "addend"),
    [(0, 0, (), None), (0, 1, (6,), (6,)), (1, 0, (6,), (3, 1)), (1, 1, (1,), (3, 6))],
)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_qgemm(device, left, right, flip_a, flip_b, columns, addend, is_quantized):
    a = draw(left, 3, 70)
    b = draw(right, 70, 6) // 2
    inputs = [a.T.copy() if flip_a else a, f32(0.02), draw(left)]
    inputs += [b.T.copy() if flip_b else b, scales(*columns), draw(right, *columns) // 4]
    inputs += [None if addend is None else 1000 * rand(*addend, dtype=np.int32)]
    inputs += [f32(0.3), draw(left, seed=2)] if is_quantized else []
    check_op(device, "QGemm", inputs, domain="com.microsoft", transA=flip_a, transB=flip_b, alpha=0.7)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [(), (48,)])
@pytest.mark.parametrize(
    ("mask", "past", "attributes"),
    [
        (None, None, {}),
        (np.int32([4, 2]), None, {"scale": 0.2}),
        (np.int32([[1, 1, 1, 1], [1, 1, 0, 0]]), None, {"mask_filter_value": -3.0}),
        (None, rand(2, 2, 2, 3, 8), {"unidirectional": 1, "outputs": 2}),
    ],
)
def test_quantized_attention(device, dtype, columns, mask, past, attributes):
    weights = draw(dtype, 20, 48) // 2
    zeros = [np.uint8(120), np.full(columns, 60 * (dtype == np.uint8), dtype)]
    inputs = [draw(np.uint8, 2, 4, 20), weights, rand(48), f32(0.005), scales(*columns), mask, *zeros, past]
    check_op(device, "QAttention", inputs, domain="com.microsoft", num_heads=2, **attributes)


def test_qlinear_conv_with_channels_last(device):
    w = [draw(np.int8, 4, 3, 3, 2) // 2, scales(4), np.zeros(4, np.int8)]
    inputs = [draw(np.uint8, 2, 7, 6, 3), f32(0.02), np.uint8(99), *w, f32(0.05), np.uint8(128)]
    check_op(device, "QLinearConv", inputs, domain="com.microsoft", channels_last=1, pads=[1, 0, 2, 1])


SIDE = 768
CODES = draw(np.uint8, 1, 2, SIDE)
WEIGHTS = draw(np.int8, SIDE, SIDE)
SCALE = f32(0.01)
ZERO = np.uint8(7)
WEIGHT_ZERO = np.int8(0)
CONTRIB = {"domain": "com.microsoft"}


@pytest.mark.parametrize(
    ("op", "inputs", "node", "kernels"),
    [
        ("MatMulInteger", [CODES, WEIGHTS, ZERO], {}, 4),
        ("QLinearMatMul", [CODES, SCALE, ZERO, WEIGHTS, SCALE, WEIGHT_ZERO, SCALE, ZERO], {}, 3),
        (
            "QLinearConv",
            [CODES.swapaxes(1, 2), SCALE, ZERO, WEIGHTS[..., None], SCALE, WEIGHT_ZERO, SCALE, ZERO],
            {},
            5,
        ),
        ("DynamicQuantizeMatMul", [rand(2, SIDE), WEIGHTS, SCALE], CONTRIB, 5),
        ("MatMulIntegerToFloat", [CODES, WEIGHTS, SCALE, SCALE, ZERO], CONTRIB, 3),
        ("QGemm", [CODES[0], SCALE, ZERO, WEIGHTS, SCALE, WEIGHT_ZERO], {**CONTRIB, "transB": 1}, 3),
        ("QAttention", [CODES, WEIGHTS, rand(SIDE), SCALE, SCALE], {**CONTRIB, "num_heads": 4}, 5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_constant_weights_are_never_converted_in_a_run(op, inputs, node, kernels):
    model, feed = node_model(op, inputs, constant=range(1, len(inputs)), **node)
    session = mlx_session(model, "cpu_as_gpu")
    ort_mlx.reset_peak_memory()
    resting = ort_mlx.memory_stats()["active_bytes"]
    with counting() as work:
        session.run(None, feed)
    assert work["kernels"] <= kernels
    assert ort_mlx.memory_stats()["peak_bytes"] - resting < WEIGHTS.nbytes
