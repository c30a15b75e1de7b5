import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from support.harness import UNOPTIMIZED, assert_close, check, counting, mlx_session, parse, rand
from support.transformer import TOLERANCE, each_float, random_codes

PRODUCTS = {
    "MatMul(narrow, weights)": 0,
    "Gemm <transB = 1> (narrow, weights, bias)": 1,
    "MatMul(narrow, transposed)": 1,
}


def dequantized_product(dtype, code_type, product, axis, block, zero_points):
    """A model with 12 outputs and 70 inputs, and its answer."""
    limits = ml_dtypes.iinfo(code_type)
    inputs = 70
    summed = PRODUCTS[product]
    shape = [12, inputs] if summed else [inputs, 12]
    blocks = [-(-size // block) if index == axis else size for index, size in enumerate(shape)]
    codes = random_codes(limits.bits, *shape) + limits.min
    zeros = (random_codes(limits.bits, *blocks) + limits.min) * zero_points
    scales = (rand(*blocks) / (8 << limits.bits)).astype(dtype)
    bias = rand(12).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = f"""g (float[rows, {inputs}] x) => (float[rows, 12] y) {{
        narrow = Cast <to = {code}> (x)
        weights = DequantizeLinear <axis = {axis}, block_size = {block}>
            (codes, scales{", zeros" * zero_points})
        transposed = Transpose(weights)
        product = {product}
        y = Cast <to = 1> (product)
    }}"""
    model = parse(
        graph, 25, codes=codes.astype(code_type), zeros=zeros.astype(code_type), scales=scales, bias=bias
    )
    spread = np.arange(shape[axis]) // block
    weights = (codes - zeros.take(spread, axis)) * scales.astype(float).take(spread, axis)
    x = rand(3, inputs).astype(dtype).astype(np.float32)
    want = x @ (weights.T if summed else weights) + (bias.astype(float) if "bias" in product else 0)
    return model, {"x": x}, [want.astype(np.float32)]


@each_float
@pytest.mark.parametrize(
    ("code_type", "block", "zero_points"),
    [
        (ml_dtypes.int4, 32, False),
        (ml_dtypes.int4, 16, True),
        (ml_dtypes.uint4, 64, False),
        (ml_dtypes.uint4, 32, True),
        (ml_dtypes.int2, 32, True),
        (np.int8, 256, True),
        (np.uint8, 32, True),
    ],
)
@pytest.mark.parametrize("product", PRODUCTS)
def test_dequantized_weights_stay_quantized(device, capfd, dtype, code_type, block, zero_points, product):
    model, feed, want = dequantized_product(dtype, code_type, product, PRODUCTS[product], block, zero_points)
    session = mlx_session(model, device, UNOPTIMIZED, verbose=1)
    assert "quantized product" in capfd.readouterr().err
    assert_close(session.run(None, feed), want, TOLERANCE[dtype])


def test_the_rewrite_survives_the_hosts_optimizations(device, capfd):
    model, feed, want = dequantized_product(
        np.float32, ml_dtypes.int4, "MatMul(narrow, weights)", 0, 32, False
    )
    assert_close(mlx_session(model, device, verbose=1).run(None, feed), want)
    assert "quantized product" in capfd.readouterr().err


@pytest.mark.parametrize(("axis", "block"), [(1, 16), (0, 10)])
def test_other_blocks_are_left_alone(device, capfd, axis, block):
    model, feed, want = dequantized_product(np.float32, np.int8, "MatMul(narrow, weights)", axis, block, True)
    assert_close(mlx_session(model, device, UNOPTIMIZED, verbose=1).run(None, feed), want)
    assert "quantized product" not in capfd.readouterr().err


@pytest.mark.parametrize(("factor", "kernels"), [("x", 1), ("value", 3)])
def test_a_gated_silu_is_one_kernel(factor, kernels):
    graph = f"""g (float[3, 8] x, float[2, 1, 8] value) => (float[2, 3, 8] y) {{
        gate = Sigmoid(x)
        activated = Mul(gate, {factor})
        y = Mul(value, activated)
    }}"""
    feed = {"x": rand(3, 8), "value": rand(2, 1, 8)}
    session = check(parse(graph), "cpu_as_gpu", feed)
    with counting() as moved:
        session.run(None, feed)
    assert moved["kernels"] <= kernels
