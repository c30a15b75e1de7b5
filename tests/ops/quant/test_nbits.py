import ml_dtypes
import numpy as np
import pytest

import ort_mlx
from support.harness import assert_close, check_rejects, counting, i64, mlx_session, node_model, parse, rand
from support.transformer import MS, TOLERANCE, check_as, each_float, i32, pack, random_codes


def n_bits(bits, block, k, n=12, rows=(2, 3), zero_points=None, bias=False, g_idx=False):
    """Inputs, attributes and a reference."""
    blocks = -(-k // block)
    codes = random_codes(bits, n, blocks * block)
    zeros = random_codes(bits, n, blocks)
    given = {None: None, "packed": pack(zeros, bits), "float": (zeros + 0.5).astype(np.float32)}[zero_points]
    block_of = np.random.default_rng(0).integers(0, blocks, k) if g_idx else np.arange(k) // block
    inputs = [
        rand(*rows, k),
        pack(codes, bits).reshape(n, blocks, -1),
        rand(n, blocks) / np.float32(np.sqrt(k) * (1 << bits - 1)),
        given,
        i32(block_of) if g_idx else None,
        rand(n) if bias else None,
    ]

    def reference(x, _, scales, given, __, bias):
        zero = {None: np.full_like(zeros, 1 << bits - 1), "packed": zeros, "float": given}[zero_points]
        weights = (codes[:, :k] - zero[:, block_of]) * scales[:, block_of]
        return [x @ weights.T + (0 if bias is None else bias)]

    # ONNX Runtime wants to know the bias's shape.
    node = {"domain": MS, "K": k, "N": n, "bits": bits, "block_size": block} | (
        {"constant": [5]} if bias else {}
    )
    return inputs, node, reference


@each_float
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("block", "k", "form"),
    [
        (16, 64, {}),
        (16, 40, {"zero_points": "packed"}),
        (32, 96, {"zero_points": "packed", "bias": True}),
        (32, 70, {"zero_points": "float", "rows": (20,)}),
        (64, 128, {"rows": ()}),
        (128, 200, {"rows": (1, 1)}),
        (256, 600, {"zero_points": "packed"}),
        (32, 96, {"g_idx": True}),
        (32, 80, {"g_idx": True, "zero_points": "packed", "bias": True}),
    ],
    ids=str,
)
def test_matmul_n_bits(device, dtype, bits, block, k, form):
    inputs, node, reference = n_bits(bits, block, k, **form)
    check_as(device, dtype, "MatMulNBits", inputs, weights=range(1, 6), reference=reference, **node)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("form", [{}, {"zero_points": "packed", "bias": True}], ids=str)
def test_matmul_n_bits_agrees_with_the_cpu_provider(device, bits, form):
    inputs, node, _ = n_bits(bits, 32, 70, **form)
    check_as(device, np.float32, "MatMulNBits", inputs, weights=range(1, 6), **node)


@pytest.mark.parametrize("form", [{"g_idx": True}, {"zero_points": "float"}, {"rows": (0,)}], ids=str)
def test_rarer_forms_agree_with_the_cpu_provider(device, form):
    inputs, node, _ = n_bits(4, 32, 96, **form)
    check_as(device, np.float32, "MatMulNBits", inputs, weights=range(1, 6), **node)


@each_float
def test_a_projection_may_be_left_out(device, dtype):
    inputs, node, _ = n_bits(4, 32, 64, bias=True)
    inputs[1] = inputs[1][:0]
    check_as(device, dtype, "MatMulNBits", inputs, weights=[1, 2], **node)


def test_long_half_precision_sums_do_not_stall(device):
    inputs, node, _ = n_bits(4, 32, 8192, n=1, rows=(1,))
    inputs[:3] = np.ones((1, 8192), np.float32), np.full_like(inputs[1], 0x99), np.ones((1, 256), np.float32)
    check_as(
        device, np.float16, "MatMulNBits", inputs, weights=[1, 2], reference=lambda *_: [[[8192]]], **node
    )


def test_bad_operands_are_errors(device):
    good, node, _ = n_bits(4, 32, 64, g_idx=True)
    check_rejects(device, "MatMulNBits", good, [rand(2, 63), *good[1:]], "for 64 inputs", **node)
    check_rejects(device, "MatMulNBits", good, [*good[:4], good[4] + 2, None], "g_idx", **node)
    check_rejects(device, "MatMulNBits", good[:3], [*good[:2], rand(5)], "cannot reshape", **node)


@pytest.mark.parametrize("block", [16, 32, 256])
def test_weights_stay_quantized(device, block):
    inputs, node, _ = n_bits(4, block, 1024, n=1024, rows=(1,))
    model, feed = node_model("MatMulNBits", inputs, constant=[1, 2], **node)
    before = ort_mlx.memory_stats()["active_bytes"]
    session = mlx_session(model, device)
    with counting() as moved:
        session.run(None, feed)
    assert ort_mlx.memory_stats()["active_bytes"] - before < 1.1 * 1024 * 1024
    assert moved["kernels"] == 1 or block == 16 or device == "cpu"


@each_float
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_bytes(device, dtype, bits, zero_points):
    data = pack(random_codes(bits, 7, 40), bits)
    zeros = pack(random_codes(bits, 7, 3), bits)
    inputs = [data, i64([[6, -1, 0], [7, -8, 2]]), rand(7, 3) / (1 << bits), zeros if zero_points else None]
    node = {"domain": MS, "bits": bits, "block_size": 16}
    check_as(device, dtype, "GatherBlockQuantized", inputs, weights=[0, 2, 3], **node)


@each_float
@pytest.mark.parametrize("code_type", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gather", "quantize", "last"), [(0, 2, 20), (1, 1, 20), (0, -1, 19), (2, 1, 20)])
def test_gather_from_four_bit_types(device, dtype, code_type, gather, quantize, last):
    shape = [3, 18, last]
    low = ml_dtypes.iinfo(code_type).min
    blocks = [2 if axis == quantize % 3 else size for axis, size in enumerate(shape)]
    codes = random_codes(4, *shape) + low
    zeros = random_codes(4, *blocks) + low
    indices = i32([[2, -1], [0, 1]])
    scales = rand(*blocks).astype(dtype)
    spread = np.arange(shape[quantize]) // 16
    want = (codes - zeros.take(spread, quantize)) * scales.astype(np.float64).take(spread, quantize)
    graph = f"""g (int32[2, 2] i) => (float[?, ?, ?, ?] y) {{
        rows = com.microsoft.GatherBlockQuantized
            <block_size = 16, gather_axis = {gather}, quantize_axis = {quantize}> (data, i, scales, zeros)
        y = Cast <to = 1> (rows)
    }}"""
    model = parse(graph, data=codes.astype(code_type), scales=scales, zeros=zeros.astype(code_type))
    got = mlx_session(model, device).run(None, {"i": indices})
    assert_close(got, [want.take(indices, gather).astype(np.float32)], TOLERANCE[dtype])
