"""Cases that MLX's Metal or CUDA kernels get wrong, and that the provider therefore builds another way.

A CPU cannot show those faults. Under `cpu_as_gpu`, these check each detour's answer and that it is taken.
"""

import numpy as np
import pytest

from harness import (
    UNOPTIMIZED,
    assert_gives,
    check_op,
    counting,
    cpu_session,
    i64,
    mlx_session,
    node_model,
    parse,
    rand,
)
from llm.support import MS, pack, random_codes

MOST_ROWS, MOST_BLOCKS = 32768, 65535


def kernels(device, model, feed):
    """Checks the model, and counts its kernels unless the device has no need of detours."""
    session = mlx_session(model, device, UNOPTIMIZED)
    with counting() as work:
        session.run(None, feed)
    assert_gives(session, feed, cpu_session(model).run(None, feed))
    return None if device == "cpu" else work["kernels"]


@pytest.mark.parametrize(
    ("shape", "axis", "count"), [((2, 4, 3), 0, 1), ((2, 4, 3), 2, 1), ((1, 4, 3), 1, 1), ((2, 4, 3), 1, 2)]
)
def test_a_scan_of_a_middle_axis_moves_it_last(device, shape, axis, count):
    model, feed = node_model("CumSum", [rand(*shape), i64(axis)], constant=[1], reverse=1)
    assert kernels(device, model, feed) in (None, count)


@pytest.mark.parametrize(("dtype", "copies"), [("float", 0), ("float16", 1), ("int16", 1), ("uint8", 1)])
@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_narrow_scatter_starts_on_a_whole_word(device, dtype, copies, is_sliced):
    graph = f"""g ({dtype}[7] x, {dtype}[2] new) => ({dtype}[?] y) {{
        both = Concat <axis = 0> (x, x)
        part = {"Slice(both, start, end)" if is_sliced else "Identity(both)"}
        y = ScatterND(part, places, new)
    }}"""
    model = parse(graph, start=i64([1]), end=i64([14]), places=i64([[0], [5]]))
    dtype = np.float32 if dtype == "float" else np.dtype(dtype)
    feed = {"x": rand(7, dtype=dtype), "new": rand(2, dtype=dtype)}
    assert kernels(device, model, feed) in (None, 2 + copies * is_sliced)


@pytest.mark.parametrize("rank", [5, 6, 11])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_a_scatter_keeps_to_ten_axes(device, dtype, rank):
    data = rand(*[2] * rank, dtype=dtype)
    indices = np.broadcast_to(i64([-1, 0]), data.shape).copy()
    check_op(device, "ScatterElements", [data, indices, data + 1], axis=-1, reduction="add")
    check_op(
        device, "ScatterND", [data, i64(1).reshape([1] * 7), rand(*[1] * 6, *data.shape[1:], dtype=dtype)]
    )


def test_a_single_column_takes_its_addend_apart(device):
    graph = """g (float[5, 4] a, float[4, N] b, float[N, 5] t) => (float[5, N] y) {
        c = Transpose(t)
        y = Gemm(a, b, c)
    }"""
    for columns, count in [(1, 2), (3, 1)]:
        feed = {"a": rand(5, 4), "b": rand(4, columns), "t": rand(columns, 5)}
        assert kernels(device, parse(graph), feed) in (None, count)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sort_of_very_many_rows_goes_in_batches(device, axis):
    def cost(rows):
        x = np.moveaxis(rand(rows, 3), 1, axis).copy()
        return kernels(
            device, *node_model("TopK", [x, i64([2])], constant=[1], outputs=2, axis=axis, largest=0)
        )

    at_once, in_batches = cost(MOST_ROWS), cost(MOST_ROWS + 1)
    assert device == "cpu" or in_batches >= at_once + 2


def test_very_many_tokens_go_to_their_experts_in_batches(device):
    experts, width = 3, 32

    def layer(outputs):
        return [pack(random_codes(4, experts, outputs, width), 4), rand(experts, outputs, 1) / 40, None]

    def cost(tokens):
        inputs = [rand(tokens, width), rand(tokens, experts), *layer(2 * width), *layer(width)]
        node = {"k": 2, "block_size": 32, "activation_type": "swiglu", "swiglu_fusion": 1}
        return kernels(device, *node_model("QMoE", inputs, constant=[2, 3, 5, 6], domain=MS, **node))

    at_once, in_batches = cost(MOST_ROWS // 2), cost(MOST_ROWS // 2 + 1)
    # A second product and a join for each of two layers.
    assert device == "cpu" or in_batches == at_once + 4


def test_a_fourier_transform_copies_a_slice(device):
    def cost(part):
        graph = f"g (float[N] x) => (y) {{ part = {part}\n pairs = Reshape(part, dims)\n y = DFT(pairs) }}"
        model = parse(graph, start=i64([1]), end=i64([17]), dims=i64([1, 8, 2]))
        return kernels(device, model, {"x": rand(17 if "Slice" in part else 16)})

    whole, sliced = cost("Identity(x)"), cost("Slice(x, start, end)")
    assert device == "cpu" or sliced == whole + 1


@pytest.mark.parametrize("last", ["Identity(t)", "Flatten(t)", "Unsqueeze(t, axes)"])
def test_a_very_wide_transpose_is_copied_once(device, last):
    model = parse(f"g (uint8[N, 2] x) => (y) {{ t = Transpose(x)\n y = {last} }}", axes=i64([0]))
    assert kernels(device, model, {"x": rand(32 * MOST_BLOCKS + 1, 2, dtype=np.uint8)}) in (None, 1)


@pytest.mark.parametrize(
    ("x", "weights", "pads"),
    [
        ((1, 24, 18, 18), (32, 24, 3, 3), 2),
        ((1, 24, 17, 18), (32, 24, 3, 3), 0),
        ((1, 24, 18, 18), (20, 24, 3, 3), 0),
        ((1, 4, 18, 18), (32, 4, 3, 3), 0),
        ((1, 3, 4, 5, 6), (8, 3, 2, 3, 3), 2),
        ((1, 16, 4, 5, 6), (20, 16, 2, 3, 3), 1),
        ((1, 16, 4, 5, 6), (8, 16, 2, 3, 3), 0),
    ],
)
def test_channels_are_padded_exactly_where_metal_would_pad_them(device, x, weights, pads):
    model, feed = node_model("Conv", [rand(*x), rand(*weights) / 16], constant=[1])
    # The convolution, and the copy that gives its result channels first.
    assert kernels(device, model, feed) in (None, 2 + pads)


def test_a_dot_product_copies_a_slice(device):
    graph = "g (float[9] x, float[8] w) => (float y) { part = Slice(x, start, end)\n y = MatMul(part, w) }"
    feed = {"x": rand(9), "w": rand(8)}
    assert kernels(device, parse(graph, start=i64([1]), end=i64([9])), feed) in (None, 2)
