"""Cases that MLX's Metal or CUDA kernels get wrong, and that the provider therefore builds another way.

A CPU cannot show those faults. Under `cpu_as_gpu`, these check each detour's answer and that it is taken:
by the quirk's name in the trace, and where it costs a kernel, by their count.
"""

import re
from pathlib import Path

import numpy as np
import pytest

from support.harness import (
    BACKEND,
    UNOPTIMIZED,
    assert_gives,
    check_op,
    counting,
    detours_in,
    f32,
    i64,
    mlx_session,
    node_model,
    parse,
    rand,
    reference_outputs,
)
from support.transformer import MS, pack, random_codes, tables

MOST_ROWS = 32768
MOST_BLOCKS = 65535


def kernels(device, model, feed):
    """Checks the model, and counts its kernels unless the device has no need of detours."""
    session = mlx_session(model, device, UNOPTIMIZED)
    with counting() as work:
        session.run(None, feed)
    assert_gives(session, feed, reference_outputs(model, feed))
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

    at_once = cost(MOST_ROWS)
    in_batches = cost(MOST_ROWS + 1)
    assert device == "cpu" or in_batches >= at_once + 2


def test_very_many_tokens_go_to_their_experts_in_batches(device):
    experts = 3
    width = 32

    def layer(outputs):
        return [pack(random_codes(4, experts, outputs, width), 4), rand(experts, outputs, 1) / 40, None]

    def cost(tokens):
        inputs = [rand(tokens, width), rand(tokens, experts), *layer(2 * width), *layer(width)]
        node = {"k": 2, "block_size": 32, "activation_type": "swiglu", "swiglu_fusion": 1}
        return kernels(device, *node_model("QMoE", inputs, constant=[2, 3, 5, 6], domain=MS, **node))

    at_once = cost(MOST_ROWS // 2)
    in_batches = cost(MOST_ROWS // 2 + 1)
    # A second product and a join for each of two layers.
    assert device == "cpu" or in_batches == at_once + 4


def test_a_fourier_transform_copies_a_slice(device):
    def cost(part):
        graph = f"g (float[N] x) => (y) {{ part = {part}\n pairs = Reshape(part, dims)\n y = DFT(pairs) }}"
        model = parse(graph, start=i64([1]), end=i64([513]), dims=i64([1, 256, 2]))
        return kernels(device, model, {"x": rand(513 if "Slice" in part else 512) / 16})

    whole = cost("Identity(x)")
    sliced = cost("Slice(x, start, end)")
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
    if device == "gpu" and BACKEND == "cuda":
        pads = 0
    model, feed = node_model("Conv", [rand(*x), rand(*weights) / 16], constant=[1])
    # The convolution, and the copy that gives its result channels first.
    assert kernels(device, model, feed) in (None, 2 + pads)


def test_a_dot_product_copies_a_slice(device):
    graph = "g (float[9] x, float[8] w) => (float y) { part = Slice(x, start, end)\n y = MatMul(part, w) }"
    feed = {"x": rand(9), "w": rand(8)}
    assert kernels(device, parse(graph, start=i64([1]), end=i64([9])), feed) in (None, 2)


@pytest.mark.parametrize(
    "reader",
    [
        "y = ScatterElements(x, places, view)",
        "y = MatMul(view, w)",
        "y = LayerNormalization(x, view)",
    ],
    ids=["scatter", "matrix times vector", "gain"],
)
def test_a_reversed_view_is_copied_before_any_kernel_reads_it(device, reader):
    def cost(first, last, step):
        graph = f"g (float[5] x, float[5] u) => (y) {{ view = Slice(u, first, last, axis, step)\n {reader} }}"
        bounds = {"first": i64([first]), "last": i64([last]), "step": i64([step]), "axis": i64([0])}
        model = parse(graph, places=i64([0, 2, 4, 1, 3]), w=rand(5, 3), **bounds)
        return kernels(device, model, {"x": rand(5), "u": rand(5, seed=1)})

    forwards = cost(0, 9, 1)
    backwards = cost(-1, -9, -1)
    assert device == "cpu" or backwards == forwards + 1


@pytest.mark.parametrize(("length", "rows", "pads"), [(22, 1, 1), (22, 11, 0), (31, 9, 1), (129, 1, 0)])
@pytest.mark.parametrize("inverse", [0, 1])
def test_short_complex_transforms_fill_their_groups_of_rows(device, length, rows, pads, inverse):
    if device == "gpu" and BACKEND == "cuda":
        pads = 0

    def cost(count):
        return kernels(device, *node_model("DFT", [rand(count, length, 2) / 16], inverse=inverse))

    in_whole_groups = cost(2 * max(256 // length, 1))
    assert cost(rows) in (None, (in_whole_groups or 0) + pads)


def sliced(reader, size, dtype="float", **constants):
    """A model in which `part` is a slice that starts at the second element."""
    graph = f"g ({dtype}[{size + 1}] x) => (y) {{ part = Slice(x, start, end)\n {reader} }}"
    model = parse(graph, start=i64([1]), end=i64([size + 1]), **constants)
    return model, {"x": rand(size + 1, dtype=np.float32 if dtype == "float" else np.dtype(dtype))}


def rotary():
    inputs = [rand(2, 2, 3, 8), *tables(20, 4), i64([[4, 5, 6]] * 2)]
    return node_model("RotaryEmbedding", inputs, constant=[1, 2], opset=23)


def rotary_step(batch):
    """The device computes the positions, so the host cannot make a lone one a scalar beforehand."""
    cosines, sines = tables(20, 4)
    graph = """g (float[B, 2, 1, 8] x, float[B, 1] times) => (y) {
        whole = Round(times)
        positions = Cast<to = 7>(whole)
        y = RotaryEmbedding(x, cosines, sines, positions)
    }"""
    feed = {"x": rand(batch, 2, 1, 8), "times": np.full((batch, 1), 4.2, np.float32)}
    return parse(graph, 23, cosines=cosines, sines=sines), feed


def quantized_experts(width):
    def layer(outputs):
        return [pack(random_codes(4, 3, outputs, width), 4), rand(3, outputs, width // 32) / 40, None]

    inputs = [rand(64, width), rand(64, 3), *layer(2 * width), *layer(width)]
    node = {"k": 2, "block_size": 32, "activation_type": "swiglu", "swiglu_fusion": 1}
    return node_model("QMoE", inputs, constant=[2, 3, 5, 6], domain=MS, **node)


def float_experts(count):
    inputs = [rand(2100, 4), rand(2100, count), rand(count, 4, 4), None, rand(count, 4, 4, seed=1), None]
    return node_model("MoE", inputs, domain=MS, k=2, activation_type="relu")


def quantized_product(block):
    inputs = [rand(40, 128), pack(random_codes(4, 64, 128 // block, block), 4), rand(64, 128 // block) / 64]
    return node_model("MatMulNBits", inputs, constant=[1, 2], domain=MS, K=128, N=64, block_size=block)


def attention_step(keys):
    inputs = [rand(1, 2, length, 64, dtype=np.float16, seed=n) for n, length in enumerate([1, keys, keys])]
    return node_model("Attention", inputs, opset=23)


def masked_attention(dtype):
    mask = rand(3, 3, dtype=dtype) if dtype == np.float32 else np.ones((3, 3), bool)
    return node_model("Attention", [*(rand(1, 2, 3, 8, seed=n) for n in range(3)), mask], opset=23)


def attention_after(masking):
    graph = f"""g (float[] q, float[] k, bool[] keep) => (float[] y) {{
        scores = MatMul(q, k)  logits = {masking}  weights = Softmax(logits)  y = MatMul(weights, k)
    }}"""
    feed = {"q": rand(1, 2, 3, 8), "k": rand(1, 2, 8, 8), "keep": np.arange(8) < 5}
    return parse(graph, fill=f32(-1e31)), feed


def sum_of(count):
    names = [f"x{n}" for n in range(count)]
    inputs = ", ".join(f"float[3] {name}" for name in names)
    model = parse(f"g ({inputs}) => (y) {{ y = Sum({', '.join(names)}) }}")
    return model, {name: rand(3, seed=name) for name in names}


def scatter_with_axes(rank):
    data = rand(*[2] * rank)
    return node_model("ScatterElements", [data, np.zeros(data.shape, np.int64), data], reduction="add")


def integer_conv(groups):
    inputs = [rand(1, 4, 6, 6, dtype=np.uint8), rand(4, 4 // groups, 3, 3, dtype=np.uint8)]
    return node_model("ConvInteger", inputs, group=groups)


def scaled_by(factor):
    return parse("g (float[3] x) => (y) { y = Mul(x, factor) }", factor=f32(factor)), {"x": rand(3)}


def convolved(channels, **node):
    return node_model("Conv", [rand(1, channels, 18, 18), rand(32, channels, 3, 3) / 16], **node)


def reversed_by(step):
    inputs = [rand(5), i64([2]), i64([9 * step]), i64([0]), i64([step])]
    return node_model("Slice", inputs, constant=[1, 2, 3, 4])


def gemm(columns):
    return node_model("Gemm", [rand(5, 4), rand(4, columns), rand(5, columns)])


def sorted_rows(rows):
    return node_model("TopK", [rand(rows, 3), i64([2])], constant=[1], outputs=2)


def transposed(rows):
    return node_model("Transpose", [rand(rows, 2, dtype=np.uint8)])


def scanned(axis):
    return node_model("CumSum", [rand(2, 4, 3), i64(axis)], constant=[1])


def narrow_scatter(dtype):
    return sliced("y = ScatterElements(part, places, part)", 2, dtype, places=i64([1, 0]))


BOTH = ["metal", "cuda"]
# For each quirk: the GPUs that have it, a model's maker, an argument that needs the detour, and one
# that does not.
DETOURS = {
    "unsigned_strides": (BOTH, reversed_by, -1, 1),
    "partial_fft_group": (["metal"], lambda rows: node_model("DFT", [rand(rows, 22, 2)]), 1, 11),
    "rope_offset_overrun": (BOTH, rotary_step, 1, 2),
    "rope_keeps_strides": (["cuda"], lambda _: rotary(), 0, None),
    "middle_axis_scan": (BOTH, scanned, 1, 2),
    "printed_constants": (BOTH, scaled_by, 21, 2),
    "fused_buffer_limit": (BOTH, sum_of, 40, 4),
    "freed_conv_padding": (["metal"], convolved, 24, 16),
    "symmetric_conv_padding": (BOTH, lambda after: convolved(16, pads=[1, 1, after, after]), 0, 1),
    "inexact_depthwise_conv": (["cuda"], integer_conv, 4, 1),
    "sorted_expert_tiles": (["metal"], quantized_experts, 96, 64),
    "sorted_expert_count": (["cuda"], float_experts, 1025, 1024),
    "row_limit": (BOTH, sorted_rows, MOST_ROWS + 1, MOST_ROWS),
    "transpose_width_limit": (BOTH, transposed, 32 * MOST_BLOCKS + 1, 32 * MOST_BLOCKS),
    "scatter_axis_limit": (BOTH, scatter_with_axes, 6, 5),
    "aligned_loads": (BOTH, narrow_scatter, "uint8", "float"),
    "addmm_column_stride": (BOTH, gemm, 1, 3),
    "attention_cache_window": (["cuda"], attention_step, 256, 255),
    "mask_overflow": (BOTH, masked_attention, np.float32, bool),
    "added_boolean_mask": (["cuda"], attention_after, "Where(keep, scores, fill)", "Add(scores, fill)"),
    "quantized_group_limit": (["cuda"], quantized_product, 128, 64),
}


@pytest.mark.parametrize("gpu", BOTH)
@pytest.mark.parametrize("quirk", DETOURS)
def test_a_detour_is_taken_on_its_gpus_and_for_its_operands_alone(quirk, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_MLX_TEST_IMITATE", gpu)
    gpus, make, exposed, safe = DETOURS[quirk]

    def detours(argument):
        model, feed = make(argument)
        path = tmp_path / f"{argument is exposed}.json"
        session = mlx_session(model, "cpu_as_gpu", UNOPTIMIZED, trace=str(path))
        assert_gives(session, feed, reference_outputs(model, feed))
        return set(detours_in(path))

    assert (quirk in detours(exposed)) == (gpu in gpus)
    assert safe is None or quirk not in detours(safe)


def test_every_detour_has_a_case():
    sources = (path.read_text() for path in (Path(__file__).parents[2] / "src").rglob("*.rs"))
    named = {name.lower() for text in sources for name in re.findall(r"quirks::(\w+)\s*\.needs_detour", text)}
    assert named == DETOURS.keys()
