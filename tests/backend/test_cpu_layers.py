"""Our Linux CPU kernels that reduce, pool, resample and recur, at odd sizes and strides."""

import sys

import numpy as np
import pytest

from support.harness import check_op, f32, i64, rand
from support.views import LAYOUTS, check_kernel, with_special

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the CPU has MLX's own kernels")

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@every_layout
@pytest.mark.parametrize("shape", [(3, 37, 5, 41), (2, 1, 9001, 3), (7, 2, 3, 2503)])
def test_reductions(shape, layout):
    ops = ["Sum", "Mean", "Prod", "Max", "Min"]
    body = " ".join(f"{op.lower()} = Reduce{op}(x, axes)" for op in ops)
    outputs = ", ".join(ops).lower()
    x = 1 + rand(*shape) / 1000
    for axes in map(i64, ([3], [0], [2], [0, 2, 3], [0, 1, 2, 3])):
        check_kernel(body, layout, outputs=outputs, tolerance=5e-4, x=x, axes=axes)
    special = x + with_special(*shape) / 1000
    check_kernel(body, layout, outputs=outputs, tolerance=5e-4, stock=True, x=special, axes=i64([2, 3]))
    check_kernel(body, layout, outputs="sum, max, min", x=rand(*shape, dtype=np.int64), axes=i64([0, 3]))


def test_a_long_sum_does_not_drift():
    for width in (1, 40):
        x = np.full((2_000_000 // width, width), 1.1, np.float32)
        check_op("cpu", "ReduceMean", [x, i64([0])], want=[x[:1]], tolerance=3e-6)


@every_layout
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 19, 41, 37), "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"),
        ((1, 3, 41, 37), "kernel_shape = [9, 13], pads = [4, 6, 0, 12]"),
        ((2, 5, 23, 37), "kernel_shape = [2, 3], strides = [1, 3], dilations = [3, 2], ceil_mode = 1"),
        ((2, 5, 23, 37), "kernel_shape = [22, 35], pads = [0, 0, 1, 0]"),
        ((2, 5, 23, 37), "kernel_shape = [3, 1], strides = [2, 1]"),
        ((3, 7, 301), "kernel_shape = [4], strides = [2], pads = [3, 3]"),
        ((1, 5, 7, 9, 11), "kernel_shape = [3, 2, 3], strides = [2, 1, 2], pads = [1, 0, 1, 1, 1, 1]"),
    ],
)
def test_pools(shape, window, layout):
    body = f"y = MaxPool<{window}>(x) z = AveragePool<{window}>(x)"
    check_kernel(body, layout, outputs="y, z", x=with_special(*shape, values=[np.inf]))
    check_kernel(body, layout, outputs="y, z", stock=True, x=with_special(*shape))
    check_kernel(f"y = MaxPool<{window}>(x)", layout, x=rand(*shape, dtype=np.int8))
    with_places = f"y, at = MaxPool<{window}>(x)"
    check_kernel(with_places, layout, outputs="y, at", x=rand(*shape).round())
    if layout == "dense":
        check_kernel(with_places, outputs="y, at", stock=True, x=with_special(*shape))


@every_layout
@pytest.mark.parametrize("channels", [3, 19])
@pytest.mark.parametrize("mode", ['"nearest"', '"linear"', '"cubic"', '"linear", antialias = 1'])
def test_resize(mode, channels, layout):
    body = f"y = Resize<mode = {mode}>(x, , , sizes)"
    for sides in [(46, 74), (10, 53)]:
        sizes = i64([2, channels, *sides])
        check_kernel(body, layout, tolerance=1e-4, x=rand(2, channels, 23, 37), sizes=sizes)
    check_kernel(body, layout, tolerance=1e-4, stock=True, x=with_special(2, channels, 23, 37), sizes=sizes)


@every_layout
def test_sampling(layout):
    grid = rand(2, 17, 19, 2)
    check_kernel("y = GridSample(x, grid)", layout, x=rand(2, 11, 13, 15), grid=grid)
    check_kernel("y = GridSample(x, grid)", layout, stock=True, x=with_special(2, 11, 13, 15), grid=grid)


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 37), (2, 5), (53, 19)])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, ""),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset = 1"),
        ("LSTM", 4, ""),
        ("LSTM", 4, ", clip = 0.7"),
    ],
)
def test_recurrent_layers(op, gates, attributes, batch, hidden, layout):
    outputs, states = ("y, h, c", "h0, c0") if op == "LSTM" else ("y, h", "h0")
    call = f'{op}<hidden_size = {hidden}, direction = "bidirectional"{attributes}>'
    body = f"{outputs} = {call}(x, w, r, b, lengths, {states})"
    operands = {
        "x": rand(17, batch, 7),
        "w": rand(2, gates * hidden, 7) / 3,
        "r": rand(2, gates * hidden, hidden) / hidden,
        "b": rand(2, 2 * gates * hidden),
        "lengths": (np.arange(batch, dtype=np.int32) * 5 + 17) % 18,
        "h0": rand(2, batch, hidden),
        "c0": rand(2, batch, hidden, seed=1),
    }
    check_kernel(body, layout, outputs=outputs, **operands)
    operands["x"][3, 0, 0] = np.inf
    operands["x"][9, 0, 0] = np.nan
    check_kernel(body, layout, outputs=outputs, stock=True, **operands)


@every_layout
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_wide_products(dtype, layout):
    a = rand(3, 1, 23, 37, dtype=dtype)
    check_kernel("y = MatMul(a, b)", layout, a=a, b=rand(2, 37, 29, dtype=dtype))
    check_kernel("y = MatMul(a, b)", layout, a=a, b=rand(37, dtype=dtype))


@pytest.mark.parametrize("layout", ["dense", "transposed", "reversed"])
@pytest.mark.parametrize("side", [1, 3, 37])
def test_determinants(side, layout):
    x = rand(7, side, side) / f32(side**0.5) * 2
    x[1, -1] = 0
    check_kernel("y = Det(x)", layout, tolerance=1e-3, x=x)
    x[2, 0, -1] = np.nan
    check_kernel("y = Det(x)", layout, tolerance=1e-3, stock=True, x=x)


@pytest.mark.parametrize("layout", ["dense", "transposed", "gapped"])
@pytest.mark.parametrize(
    ("rule", "decays"), [("gated_delta", 3), ("gated_delta", 57), ("gated", 3), ("delta", 3)]
)
def test_linear_attention(rule, decays, layout):
    call = f'com.microsoft.LinearAttention<q_num_heads = 6, kv_num_heads = 3, update_rule = "{rule}">'
    check_kernel(
        f"y, state = {call}(q, k, v, past, decay, beta)",
        layout,
        outputs="y, state",
        q=rand(2, 21, 6 * 19),
        k=rand(2, 21, 3 * 19) / 5,
        v=rand(2, 21, 3 * 37),
        past=rand(2, 3, 19, 37),
        decay=-np.abs(rand(2, 21, decays)),
        beta=np.abs(rand(2, 21, 3)) / 3,
    )


@every_layout
def test_attention_gives_zeros_for_a_hidden_row_under_a_guard(layout):
    body = """t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) m = Add(s, mask) w = Softmax(m)
        none = Constant<value_float = 0.0>() bad = IsNaN(w) kept = Where(bad, none, w) y = MatMul(kept, v)"""
    mask = np.where(rand(2, 1, 53, 67, dtype=bool), f32(0), f32(-np.inf))
    mask[:, :, 5] = -np.inf
    check_kernel(
        body, layout, q=rand(2, 3, 53, 19), k=rand(2, 3, 67, 19) / 4, v=rand(2, 3, 67, 23), mask=mask
    )


@every_layout
def test_log_softmax(layout):
    check_kernel("y = LogSoftmax(x)", layout, x=rand(3, 53, 203) * 9)
    check_kernel("y = LogSoftmax(x)", layout, stock=True, x=with_special(3, 53, 203))


@pytest.mark.parametrize("layout", ["dense", "transposed", "gapped"])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotation_by_tables(interleaved, layout):
    call = f"RotaryEmbedding<num_heads = 3, rotary_embedding_dim = 22, interleaved = {interleaved}>"
    tables = {"cos": rand(2, 17, 11), "sin": rand(2, 17, 11, seed=1)}
    for shape in [(2, 3, 17, 26), (2, 17, 78)]:
        check_kernel(f"y = {call}(x, cos, sin)", layout, x=with_special(*shape), **tables)


@pytest.mark.parametrize("spread", [1, 3, 2**58])
def test_keys_are_found_however_far_apart(spread):
    keys = np.random.default_rng(0).permutation(41)[:29] - 20
    attributes = {"keys_int64s": keys * spread, "values_int64s": range(29)}
    x = np.arange(-25, 26) * spread + i64([[0], [1]])
    check_op("cpu", "LabelEncoder", [x], domain="ai.onnx.ml", domain_opset=2, **attributes)


@pytest.mark.parametrize("batch", [1, 53])
def test_a_quantized_lstm(batch):
    body = """y, h, c = com.microsoft.DynamicQuantizeLSTM<hidden_size = 19, direction = "bidirectional">(
        x, w, r, , lengths, , , , scale, shift, scale, shift)"""
    check_kernel(
        body,
        outputs="y, h, c",
        # The CPU provider has a scale for each thread's rows, and one code may round the other way.
        stock=batch > 1,
        tolerance=2e-3,
        x=rand(7, batch, 5),
        w=rand(2, 5, 76, dtype=np.int8),
        r=rand(2, 19, 76, dtype=np.int8),
        lengths=(np.arange(batch, dtype=np.int32) * 5 + 7) % 8,
        scale=np.abs(rand(2, 76)) / 30,
        shift=np.zeros((2, 76), np.int8),
    )
