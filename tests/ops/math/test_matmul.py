"""MatMul, Gemm, FusedGemm and FusedMatMul."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

from support.harness import (
    FLOATS,
    assert_gives,
    check,
    check_op,
    check_rejects,
    i64,
    mlx_session,
    node_model,
    parse,
    rand,
)

WIDE_INTS = [np.int32, np.uint32, np.int64, np.uint64]
SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (5, 4, 1)),
    ((0, 4), (4, 5)),
    ((3, 0), (0, 5)),
    ((0,), (0,)),
    ((3, 4), (4, 0)),
    ((0, 3, 4), (1, 4, 5)),
]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_matmul_shapes(device, left, right, dtype):
    a = rand(*left, dtype=dtype)
    b = rand(*right, dtype=dtype, seed=1)
    check_op(device, "MatMul", [a, b], want=[a @ b])


@pytest.mark.parametrize("opset", [7, 9, 13])
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_products_in_every_opset(device, dtype, opset):
    a = rand(3, 4, dtype=dtype)
    b = rand(4, 5, dtype=dtype)
    c = rand(5, dtype=dtype)
    check_op(device, "MatMul", [a, b], opset=opset, want=[a @ b])
    check_op(device, "Gemm", [a, b, c], opset=opset, alpha=0.5, beta=2.0, want=[a @ b / 2 + 2 * c])


def test_bfloat16_products(device):
    model = """g (float[3, 4] x) => (float[3, 3] y) {
        a = Cast<to = 16>(x)
        b = Gemm<transB = 1, alpha = 0.5>(a, a)
        c = MatMul(b, b)
        y = Cast<to = 1>(c)
    }"""
    x = rand(3, 4, dtype=np.int8).astype(np.float32) // 4
    half = (x @ x.T / 2).astype(bfloat16).astype(np.float32)
    (y,) = mlx_session(parse(model), device).run(None, {"x": x})
    np.testing.assert_array_equal(y, (half @ half).astype(bfloat16).astype(np.float32))


@pytest.mark.parametrize("dtype", WIDE_INTS)
def test_integer_products(device, dtype):
    a = rand(3, 4, dtype=dtype)
    b = rand(4, 5, dtype=dtype)
    c = rand(5, dtype=dtype)
    check_op(device, "MatMul", [a, b])
    check_op(device, "Gemm", [a, b, c], alpha=2.0, beta=3.0, want=[2 * a @ b + 3 * c])


def test_int64_products_pass_53_bits(device):
    check_op(device, "MatMul", [i64([[2**31 + 1, -3]]), i64([[2**30 + 1], [2**40 + 7]])])


def test_integer_products_span_blocks_of_terms(device):
    a = rand(300, 50, dtype=np.int32)
    b = rand(50, 300, dtype=np.int32)
    model, feed = node_model("MatMul", [a, b])
    # Each block is evaluated before the next is built, so there is nothing to replay.
    assert_gives(mlx_session(model, device, compile="off"), feed, [a @ b])


@pytest.mark.parametrize("addend", [None, (), (1,), (5,), (1, 5), (3, 1), (3, 5)])
@pytest.mark.parametrize(("flip_a", "flip_b"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_gemm_transposes_and_addends(device, flip_a, flip_b, addend):
    a = rand(*(3, 4)[:: 1 - 2 * flip_a])
    b = rand(*(4, 5)[:: 1 - 2 * flip_b])
    inputs = [a, b] + ([] if addend is None else [rand(*addend)])
    check_op(device, "Gemm", inputs, transA=flip_a, transB=flip_b, alpha=0.5, beta=-2.0)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 4, 5), (3, 0, 5), (3, 4, 0), (1, 4, 1)])
def test_gemm_of_empty_and_thin_matrices(device, m, k, n):
    a = rand(m, k)
    b = rand(k, n)
    c = rand(n)
    check_op(device, "Gemm", [a, b, c], beta=2.0, want=[a @ b + 2 * c])


def test_gemm_with_zero_beta_ignores_nan(device):
    check_op(device, "Gemm", [rand(3, 4), rand(4, 5), np.full(5, np.nan, np.float32)], beta=0.0)


@pytest.mark.parametrize(("op", "domain"), [("Gemm", ""), ("FusedMatMul", "com.microsoft")])
def test_alpha_applies_before_float16_overflows(device, op, domain):
    a = np.full((2, 64), 64, np.float16)
    check_op(device, op, [a, a], domain=domain, transB=1, alpha=1 / 64, want=[np.full((2, 2), 4096, a.dtype)])


def test_products_of_strided_and_broadcast_operands(device):
    model = """g (float[4, 6] x) => (float[2, 3, 3] y, float[3, 3] z) {
        columns = Slice(x, zero, end, one, two)
        rows = Transpose(columns)
        repeated = Expand(rows, dims)
        y = MatMul(repeated, columns)
        z = Gemm<transA = 1>(columns, columns, two_floats)
    }"""
    constants = {"zero": i64([0]), "end": i64([6]), "one": i64([1]), "two": i64([2]), "dims": i64([2, 3, 4])}
    check(parse(model, two_floats=np.float32([2]), **constants), device, {"x": rand(4, 6)})


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_fused_matmul_transposes(device, flags):
    def stored(x, flip, batch):
        x = x.swapaxes(-1, -2) if flip else x
        return np.ascontiguousarray(np.moveaxis(x, -2, 0) if batch else x)

    inputs = [stored(rand(2, 6, 3, 4), *flags[:2]), stored(rand(2, 6, 4, 5), *flags[2:])]
    attributes = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags, strict=True))
    check_op(device, "FusedMatMul", inputs, domain="com.microsoft", alpha=0.25, **attributes)


@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_fused_matmul_shapes(device, left, right):
    a = rand(*left)
    b = rand(*right, seed=1)
    check_op(device, "FusedMatMul", [a, b], domain="com.microsoft", alpha=2.0, want=[2 * (a @ b)])


@pytest.mark.parametrize(
    ("op", "bad", "message"),
    [
        ("MatMul", [(3, 4), (5, 4)], "cannot multiply"),
        ("MatMul", [(), (4, 5)], "cannot multiply"),
        ("MatMul", [(2, 3, 4), (3, 4, 5)], "broadcast"),
        ("Gemm", [(3, 4), (5, 5), (5,)], "cannot multiply"),
        ("Gemm", [(1, 3, 4), (4, 5), (5,)], "expected 2 dimensions"),
        ("Gemm", [(1, 4), (4, 5), (3, 5)], "cannot add"),
    ],
)
def test_bad_shapes_are_errors(device, op, bad, message):
    good = [rand(3, 4), rand(4, 5), rand(5)][: len(bad)]
    check_rejects(device, op, good, [rand(*shape) for shape in bad], message)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"]),
        *((name, {"activation_alpha": 0.3}) for name in ["Elu", "LeakyRelu", "ThresholdedRelu"]),
        *(
            (name, {"activation_alpha": 0.3, "activation_beta": 0.7})
            for name in ["HardSigmoid", "ParametricSoftplus", "ScaledTanh"]
        ),
        ("Selu", {"activation_alpha": 0.3, "activation_gamma": 1.5}),
    ],
)
def test_fused_gemm(device, activation, parameters):
    node = {"domain": "com.microsoft", "activation": activation, "transB": 1, "alpha": 0.5, "beta": 2.0}
    check_op(device, "FusedGemm", [rand(3, 4), rand(5, 4), rand(5)], **node, **parameters)
