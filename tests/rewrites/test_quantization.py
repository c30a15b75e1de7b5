"""The quantizer's output becomes products on 8-bit weights, and round trips without integers."""

import numpy as np
import pytest

import ort_mlx
from support.harness import (
    UNOPTIMIZED,
    AtMost,
    assert_gives,
    counting,
    cpu_session,
    f32,
    mlx_session,
    node_model,
    parse,
    rand,
)


def codes(*shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def dynamic_product(depth, width, dtype, per_column):
    graph = """g (float[] x) => (float[] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        scales = Mul(scale, ws)
        sums = MatMulInteger(q, w, zero, wz)
        floats = Cast<to = 1>(sums)
        y = Mul(floats, scales)
    }"""
    shape = [width] if per_column else []
    scales = np.asarray(np.abs(rand(*shape)) / (30 * depth))
    # Without VNNI, the CPU provider's sums of two products saturate at 16 bits.
    weights = codes(depth, width, dtype=dtype) // 2
    return parse(graph, w=weights, ws=scales, wz=np.asarray(codes(*shape, dtype=dtype, seed=1) // 2))


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("depth", [7, 96, 192, 1024])
def test_a_dynamically_quantized_product(rewrites, depth, dtype, per_column):
    feeds = ({"x": rand(*rows, depth)} for rows in [(2, 35), (1,), ()])
    # Two to quantize, and then taking the zero point off, any padding, and the product.
    assert rewrites(dynamic_product(depth, 19, dtype, per_column), *feeds) == (
        "int8 product x1",
        AtMost(4 + (depth == 7)),
    )


def test_eight_bit_weights_are_never_expanded():
    side = 1024
    session = mlx_session(dynamic_product(side, side, np.int8, True), "cpu_as_gpu", UNOPTIMIZED)
    ort_mlx.reset_peak_memory()
    resting = ort_mlx.memory_stats()["active_bytes"]
    session.run(None, {"x": rand(2, side)})
    assert ort_mlx.memory_stats()["peak_bytes"] - resting < side * side


def test_a_product_of_the_wrong_depth_is_an_error(device):
    session = mlx_session(dynamic_product(64, 8, np.int8, True), device, UNOPTIMIZED)
    with pytest.raises(Exception, match=r"cannot multiply uint8\[2, 63\] by 64 rows"):
        session.run(None, {"x": rand(2, 63)})


@pytest.mark.parametrize("size", [1, 255, 4097, 300_000])
@pytest.mark.parametrize("shift", [0, 9, -9])
def test_dynamic_quantization_is_exact_at_any_size(device, size, shift):
    model, feed = node_model("DynamicQuantizeLinear", [np.round(rand(size) * 8) / 8 + shift], outputs=3)
    assert_gives(mlx_session(model, device), feed, cpu_session(model).run(None, feed))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize(("scale", "zero"), [(0.25, 3), (0.5, 0)], ids=["the same", "others"])
def test_a_round_trip_is_exact_and_one_kernel(device, dtype, scale, zero):
    graph = "g (float[] x) => (float[] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, t, u) }"
    model = parse(graph, s=f32(0.25), z=np.array(3, dtype), t=f32(scale), u=np.array(zero, dtype))
    special = f32([0.125, 0.375, -0.125, -0.01, -0.75, 1e9, -1e9, np.inf, -np.inf, np.nan])
    feed = {"x": np.concatenate([special, rand(300) * 40])}
    session = mlx_session(model, device, UNOPTIMIZED)
    with counting() as work:
        got = session.run(None, feed)
    assert work["kernels"] == 1 or device == "cpu"
    want = cpu_session(model, UNOPTIMIZED).run(None, feed)
    assert got[0].tobytes() == want[0].tobytes()
    assert_gives(session, feed, want)


@pytest.mark.parametrize(("scale", "kernels"), [("s", 1), ("t", 2)])
def test_rounding_again_after_a_reshape_costs_nothing(rewrites, scale, kernels):
    graph = f"""g (float[] x) => (float[] y) {{
        q = QuantizeLinear(x, s, z)  rounded = DequantizeLinear(q, s, z)  flat = Flatten(rounded)
        r = QuantizeLinear(flat, {scale}, z)  again = DequantizeLinear(r, {scale}, z)  y = Identity(again)
    }}"""
    model = parse(graph, s=f32(0.013), t=f32(0.25), z=np.array(100, np.uint8))
    assert rewrites(model, {"x": rand(3, 5, 7)})[1] <= kernels


def test_a_quantized_convolution_adds_two_kernels_to_a_float_one(rewrites):
    graph = """g (float[] x) => (float[] y) {
        weights = DequantizeLinear<axis = 0>(w, ws, wz)
        bias = DequantizeLinear<axis = 0>(b, ws)
        sums = Conv(x, weights, bias)
        q = QuantizeLinear(sums, s, z)
        left = DequantizeLinear(q, s, z)
        right = DequantizeLinear(q, s, z)
        y = Add(left, right)
    }"""
    # Eighths keep every sum exact, so that no rounding can differ.
    weights = {"w": rand(16, 16, 3, 3, dtype=np.int8), "b": rand(16, dtype=np.int32)}
    weights |= {"ws": f32([0.125, 0.25] * 8), "wz": np.zeros(16, np.int8)}
    model = parse(graph, s=f32(0.5), z=np.array(128, np.uint8), **weights)
    # The convolution, its bias, the sum and the last copy, and then the weights and one round trip.
    assert rewrites(model, {"x": np.round(rand(1, 16, 5, 5))}) == (
        "quantization round trip x2",
        AtMost(4 + 2),
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize(
    ("product", "axis", "kernels"),
    [
        ("y = MatMul(x, weights)", 1, 1),
        ("turned = Transpose(weights)  y = MatMul(x, turned)", 0, 1),
        ("y = Gemm(x, weights, bias)", -1, 2),
        ("y = Gemm<transB = 1>(x, weights, bias)", 0, 2),
    ],
)
def test_a_product_with_dequantized_weights(rewrites, dtype, per_column, product, axis, kernels):
    graph = (
        f"g (float[] x) => (float[] y) {{ weights = DequantizeLinear<axis = {axis}>(w, s, z)  {product} }}"
    )
    shape = [19] if per_column else []
    weights = {"w": codes(*((19, 96) if axis == 0 else (96, 19)), dtype=dtype), "bias": rand(19)}
    model = parse(
        graph, s=f32(np.abs(rand(*shape)) / 900), z=np.asarray(codes(*shape, dtype=dtype)), **weights
    )
    feeds = ({"x": rand(rows, 96)} for rows in (35, 1, 0))
    assert rewrites(model, *feeds) == ("quantized product x1", AtMost(kernels))


def test_scales_along_the_summed_axis_are_not_taken_for_the_columns(rewrites):
    graph = (
        "g (float[] x) => (float[] y) { weights = DequantizeLinear<axis = 0>(w, s)  y = MatMul(x, weights) }"
    )
    model = parse(graph, w=codes(32, 32, dtype=np.uint8), s=rand(32) / 900)
    assert rewrites(model, {"x": rand(3, 32)})[0] == ""
