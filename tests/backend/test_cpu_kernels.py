"""Our Linux CPU kernels against MLX's stock ones, which `cpu_as_gpu` keeps.

Sizes are odd, and large enough to be split among threads. Operands arrive as views of other layouts.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from support.harness import (
    UNOPTIMIZED,
    assert_close,
    check_op,
    detours_in,
    f32,
    i64,
    mlx_session,
    parse,
    rand,
)

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="elsewhere both devices have MLX's own kernels"
)

SPECIAL = f32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, 88.0, -88.0, 200.0, -200.0, 3e38, -3e38])
LAYOUTS = ["dense", "transposed", "reversed", "gapped", "same rows", "same columns"]


def laid_out(name, array, layout):
    """Nodes that make `name` a view in `layout`, and the input that they start from."""
    last = array.ndim - 1
    if layout == "transposed" and last > 0:
        return f"{name} = Transpose({name}_in)", array.T
    if layout == "reversed" and last >= 0:
        return f"{name} = Slice({name}_in, last, lowest, last, last)", array[..., ::-1]
    if layout == "gapped" and last >= 0:
        return f"{name} = Slice({name}_in, zero, highest, last, two)", array.repeat(2, -1)
    if layout.startswith("same") and last > 0:
        nodes = f"{name}_ = Constant<value_ints = {list(array.shape)}>() {name} = Expand({name}_in, {name}_)"
        return nodes, array[..., -1:, :] if layout == "same rows" else array[..., -1:]
    return f"{name} = Identity({name}_in)", array


def compare(body, layout="dense", tolerance=None, **operands):
    """Checks that `body` gives the same `y` from our kernels as from MLX's, and returns it."""
    views = {name: laid_out(name, np.asarray(array), layout) for name, array in operands.items()}
    feed = {f"{name}_in": array.copy() for name, (_, array) in views.items()}
    bounds = {"last": -1, "zero": 0, "two": 2, "lowest": -(2**62), "highest": 2**62}
    nodes = "\n".join([*(node for node, _ in views.values()), body])
    model = parse(f"g () => (y) {{ {nodes} }}", 24, **{name: i64([at]) for name, at in bounds.items()})
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    )
    kept = {name: array.copy() for name, array in feed.items()}
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(folder, "ours")
        stock = Path(folder, "stock")
        got = mlx_session(model, "cpu", UNOPTIMIZED, trace=str(ours)).run(None, feed)
        want = mlx_session(model, "cpu_as_gpu", UNOPTIMIZED, trace=str(stock)).run(None, feed)
        assert "scalar_kernels" in detours_in(ours)
        assert "scalar_kernels" not in detours_in(stock)
    assert_close(got, want, tolerance)
    np.testing.assert_equal(feed, kept)
    return got[0]


def with_special(*shape, seed=0):
    x = rand(*shape, seed=seed)
    places = np.random.default_rng(seed).choice(x.size, 3 * len(SPECIAL), replace=False)
    x.flat[places] = np.tile(SPECIAL, 3)
    return x


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "op", ["Atan", "Cos", "Erf", "Exp", "Round", "Sigmoid", "Sin", "Tanh", "Relu", "LeakyRelu", "Gelu"]
)
def test_unary(op, layout):
    x = with_special(3, 151, 157)
    # MLX's own sine is not even finite for the largest numbers.
    compare(f"y = {op}(x)", layout, x=np.where(np.abs(x) == f32(3e38), 0.5, x) if op in ("Cos", "Sin") else x)


def test_sines_of_large_numbers():
    x = rand(300) * f32(10) ** np.linspace(0, 37, 300, dtype=np.float32)
    for op, function in [("Sin", np.sin), ("Cos", np.cos)]:
        check_op("cpu", op, [x], want=[f32(function(x.astype(float)))])


def test_arctangents_of_every_size_are_within_three_steps():
    x = f32(np.concatenate([np.linspace(-3, 3, 60001), np.logspace(-37, 38, 5000)]))
    np.testing.assert_array_max_ulp(compare("y = Atan(x)", x=x), f32(np.arctan(x.astype(float))), 3)


@pytest.mark.parametrize("op", ["Atan", "Sin", "Tanh"])
def test_odd_functions_keep_the_sign_of_zero(op):
    x = np.tile(f32([0.0, -0.0]), 200)
    np.testing.assert_array_equal(np.signbit(compare(f"y = {op}(x)", x=x)), np.signbit(x))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Max", "Min", "Equal", "Less", "Greater"])
def test_binary(op, layout):
    a = with_special(3, 151, 157)
    for b in (with_special(3, 151, 157, seed=1), with_special(157), with_special(2, 1, 151, 1), f32(0)):
        compare(f"y = {op}(a, b)", layout, 0, a=a, b=b)
    with np.errstate(over="ignore"):
        compare(f"y = {op}(a, b)", layout, 0, a=a.astype(np.float16), b=a[1].astype(np.float16))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", ["And(a, b)", "Or(a, b)", "Xor(a, b)", "Equal(a, b)", "Not(a)"])
def test_logic(call, layout):
    for shape in [(3, 301, 307), (307,), (3, 301, 1), ()]:
        compare(f"y = {call}", layout, 0, a=rand(3, 301, 307) > 0, b=rand(*shape, seed=1) > 0)


@pytest.mark.parametrize("area", [1535, 1536, 3072, 5003])
def test_a_channels_value_lasts_for_its_whole_plane(area):
    """The kernel's blocks have 1,536 elements, and a function may write over its operand's."""
    body = "c = Mul(scale, x) d = Sub(shift, c) y = Max(d, scale)"
    compare(body, tolerance=0, x=rand(2, 5, area), scale=rand(5, 1), shift=rand(2, 5, 1, seed=1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_where(layout):
    keep = rand(3, 1, 157, dtype=bool)
    a = with_special(3, 151, 157)
    compare("y = Where(keep, a, b)", layout, 0, keep=keep, a=a, b=with_special(151, 1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gated_silu(layout):
    body = "s = Sigmoid(x) g = Mul(x, s) y = Mul(g, v)"
    large = rand(3, 151, 157)
    small = with_special(157)
    for x, v in [(with_special(3, 151, 157), large), (large, small), (small, large)]:
        compare(body, layout, x=np.where(np.abs(x) == 88, 0, x), v=np.clip(v, -200, 200))


def test_a_reused_buffer_may_be_either_operand_or_both():
    body = "c = Add(a, b) d = Sub(b, c) e = Mul(d, d) t = Transpose(e) y = Sub(e, t)"
    compare(body, tolerance=0, a=rand(301, 301), b=rand(301))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_casts(layout):
    compare("y = Cast<to = 10>(x)", layout, 0, x=with_special(257, 259))
    compare("y = Cast<to = 1>(x)", layout, 0, x=np.arange(2**16, dtype=np.uint16).view(np.float16))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_integers_become_floats(dtype, layout):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (257, 259)).astype(dtype)
    compare("y = Cast<to = 1>(x)", layout, 0, x=x)


# A constant row's layer norm is all rounding error.
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "same columns"])
@pytest.mark.parametrize("width", [1, 7, 203, 9001])
def test_rows(width, layout):
    x = rand(3, 23000 // width, width) * 3 + 1
    gain = rand(width)
    bias = rand(width, seed=1)
    x[0, 0, 0] = np.nan
    x[0, 1, -1] = np.inf
    x[1, 0, 0] = -np.inf
    x[1, 1] = -np.inf
    compare("y = Softmax(x)", layout, x=x)
    compare("y = LayerNormalization(x, gain, bias)", layout, 1e-4, x=x, gain=gain, bias=bias)
    compare("y = RMSNormalization(x, gain)", layout, 1e-4, x=x, gain=gain)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 301, 259), (67, 301, 259), (259, 1, 3), (9, 5, 50)]
)
def test_products(rows, depth, columns, layout):
    a = rand(rows, depth)
    b = rand(depth, columns) / depth
    a[-1, 0] = np.inf
    b[0, -1] = np.nan
    compare("y = MatMul(a, b)", layout, a=np.stack([a, -a]), b=b)
    compare("y = MatMul(a, b)", layout, a=a.astype(np.float16), b=b.astype(np.float16))
    for c in (rand(columns), rand(rows, 1), rand(rows, columns)):
        compare("y = Gemm<alpha = 0.5, beta = -2.0, transB = 1>(a, b, c)", layout, a=a, b=b.T, c=c)
        compare("y = Gemm<alpha = 0.5, beta = -2.0>(a, b, c)", layout, a=a, b=b, c=c)


WINOGRAD = [
    ((2, 32, 21, 24), (40, 32, 3, 3), [1, 1, 1, 1]),
    ((1, 40, 15, 13), (136, 40, 3, 3), [0, 4, 1, 2]),
    ((50, 32, 1, 3), (32, 32, 3, 3), [1, 0, 1, 0]),
]


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((2, 5, 37, 41), (19, 5, 3, 3), "pads = [1, 1, 1, 1]"),
        ((2, 3, 37, 41), (19, 3, 7, 4), "pads = [3, 0, 2, 5], strides = [2, 3]"),
        ((1, 33, 7, 9), (101, 33, 3, 2), "pads = [2, 1, 0, 3], dilations = [2, 3]"),
        ((3, 17, 1001), (1, 17, 7), "pads = [9, 9], dilations = [3]"),
        ((1, 17, 49), (9, 17, 1), "strides = [1]"),
        ((2, 5, 301), (9, 5, 4), "pads = [2, 3], strides = [2]"),
        ((2, 5, 3, 151), (9, 5, 1, 3), "pads = [1, 1, 1, 0], strides = [2, 1]"),
        *((x, weights, f"pads = {pads}") for x, weights, pads in WINOGRAD),
        ((2, 27, 301), (12, 9, 16), "group = 3, pads = [8, 8]"),
        ((1, 16, 19, 21), (6, 8, 3, 3), "group = 2, strides = [2, 1]"),
        ((2, 35, 29, 31), (35, 1, 3, 5), "group = 35, pads = [1, 2, 1, 2], strides = [1, 2]"),
        ((1, 35, 999), (35, 1, 3), "group = 35, pads = [9, 9], dilations = [9]"),
    ],
)
def test_convolutions(x, weights, attributes, layout):
    x = rand(*x)
    for value in (0, np.nan, np.inf):
        x.flat[x.size // 2] = value
        compare(f"y = Conv<{attributes}>(x, w)", layout, x=x, w=rand(*weights) / weights[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pools(layout):
    x = np.clip(with_special(2, 35, 41, 37), -9, np.inf)
    for op in ("MaxPool", "AveragePool"):
        compare(f"y = {op}<kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]>(x)", layout, x=x)
    compare("y = ReduceMean(x, two)", layout, x=x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 301), (2, 7), (3, 200), (49, 49), (101, 131)])
def test_attention(queries, keys, layout):
    parts = {"q": rand(2, 6, queries, 19), "k": rand(2, 2, keys, 19), "v": rand(2, 2, keys, 23)}
    parts["q"][0, 1, 0, 0] = np.nan
    parts["k"][1, 1, 5, 0] = np.inf
    keep = rand(2, 1, queries, keys, dtype=bool)
    keep[0, 0, -1] = False
    compare("y = Attention(q, k, v)", layout, **parts)
    compare("y = Attention<is_causal = 1>(q, k, v)", layout, **parts)
    # This hides whole blocks of keys before the first that is seen.
    padding = np.broadcast_to(np.arange(keys) > keys * 0.8, (1, 1, queries, keys)).copy()
    for mask in (keep, np.where(keep, rand(queries, keys), f32(-np.inf)), np.where(padding, 0, f32(-np.inf))):
        compare("y = Attention(q, k, v, mask)", layout, mask=mask, **parts)


@pytest.mark.parametrize("rows", [1, 3, 67])
@pytest.mark.parametrize("blocks", [1, 11, 16])
@pytest.mark.parametrize("block", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantized_products(bits, block, blocks, rows):
    rng = np.random.default_rng(0)
    outputs = 259
    codes = rng.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8)
    zeros = rng.integers(0, 256, (outputs, -(-blocks * bits // 8)), np.uint8)
    x = rand(rows, blocks * block)
    scales = rand(outputs, blocks) / f32(2**bits * 10)
    x[1:2, 5] = np.nan
    call = f"com.microsoft.MatMulNBits<K = {x.shape[1]}, N = {outputs}, bits = {bits}, block_size = {block}>"
    compare(f"y = {call}(x, codes, scales, zeros)", x=x, codes=codes, scales=scales, zeros=zeros)
