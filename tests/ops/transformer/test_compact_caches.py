"""`GroupQueryAttention` with caches that hold only a window, or narrow codes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from support.decoding import zeros_at
from support.harness import (
    assert_close,
    check_op,
    check_rejects,
    counting,
    cpu_session,
    mlx_session,
    node_model,
    rand,
)
from support.transformer import MS, attend, by_head, causal, i32, tables

OP = "GroupQueryAttention"
NODE = {"domain": MS, "outputs": 3, "num_heads": 4, "kv_num_heads": 2}
SLIDING = {"sliding_window_cache": 1, "local_window_size": 4}
CODES = {8: np.int8, 4: np.uint8}


def operands(length, totals, cache, extra=None, seed=0, dtype=np.float32, size=16):
    parts = [
        rand(len(totals), length, heads * size, seed=(i, seed), dtype=dtype)
        for i, heads in enumerate([4, 2, 2])
    ]
    inputs = [*parts, *cache, i32(totals) - 1, i32(max(*totals, length))] + [None] * 10
    for index, value in (extra or {}).items():
        inputs[index] = value
    while inputs[-1] is None:
        inputs.pop()
    return inputs


def quantized(bits, mode="PER_CHANNEL", size=16):
    """The attributes, and the scales by their indices."""
    shape = (1, 2, 1, size) if mode == "PER_CHANNEL" else (1,)
    scales = {index: (np.abs(rand(*shape, seed=index)) + 1) / (1 << bits - 1) for index in (12, 13)}
    return {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}, scales


def resident(total, capacity):
    stride = capacity - SLIDING["local_window_size"] + 1
    return total - stride * -(-max(total - capacity, 0) // stride)


def run_in_place(session, feed, caches=("in3", "in4")):
    """The first output. The others are written over the caches in `feed`."""
    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_input(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("out0")
    for name, past in zip(("out1", "out2"), caches, strict=True):
        x = feed[past]
        binding.bind_output(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


@pytest.mark.parametrize("offset", [None, 64, 4], ids=["apart", "shared", "unaligned"])
@pytest.mark.parametrize(("capacity", "bits"), [(4, 0), (7, 0), (6, 8), (7, 4)])
def test_a_sliding_cache_through_chunks_of_any_length(device, capacity, bits, offset):
    """Two sequences take seeded numbers of tokens from each padded chunk, with a bias by position."""
    rng = np.random.default_rng([capacity, bits])
    node, scales = quantized(bits, size=32) if bits else ({}, {})
    node |= NODE | SLIDING | ({} if bits else {"do_rotary": 1})
    empty = np.zeros((2, 2, capacity, 16 if bits == 4 else 32), CODES.get(bits, np.float32))
    theirs = [empty, empty]
    ours = [zeros_at([empty.nbytes // 4], offset or 0).view(empty.dtype).reshape(empty.shape) for _ in "kv"]
    totals = np.zeros(2, int)
    session = reference = None
    for step, length in enumerate([3, 1, 1, 9, 1, 1, 1, 2, 1, 5, 1]):
        counts = rng.integers(step == 0, length + 1, 2) if step % 3 == 0 else np.array([length, length])
        totals += counts
        extra = scales or dict(zip((7, 8), tables(40, 16), strict=True))
        extra = extra | {10: rand(2, 1, length, max(*totals, length)), 16: i32(counts)}
        model, feed = node_model(OP, operands(length, totals, theirs, extra, step, size=32), **node)
        session = session or mlx_session(model, device)
        reference = reference or cpu_session(model)
        want, *theirs = reference.run(None, feed)
        feed |= {"in3": ours[0], "in4": ours[1]}
        if offset is None:
            got, *ours = session.run(None, feed)
        else:
            got = run_in_place(session, feed)
        for entry, (count, total) in enumerate(zip(counts, totals, strict=True)):
            rows = resident(total, capacity)
            assert_close(
                [got[entry, :count], *(x[entry, :, :rows] for x in ours)],
                [want[entry, :count], *(x[entry, :, :rows] for x in theirs)],
            )


@pytest.mark.parametrize(("length", "totals"), [(11, [11, 11]), (1, [9, 2]), (3, [13])])
def test_a_sliding_cache_without_query_lengths(device, length, totals):
    cache = [rand(len(totals), 2, 6, 16, seed=seed) for seed in (0, 1)]
    model, feed = node_model(OP, operands(length, totals, cache), **NODE, **SLIDING)

    def defined(session):
        y, *caches = session.run(None, feed)
        rows = [x[entry, :, : resident(total, 6)] for x in caches for entry, total in enumerate(totals)]
        return rows + [y[entry, :total] for entry, total in enumerate(totals)]

    assert_close(defined(mlx_session(model, device)), defined(cpu_session(model)))


def test_a_step_that_drops_nothing_copies_no_cache(device):
    cache = [zeros_at((1, 2, 512, 16), 64) for _ in "kv"]
    model, feed = node_model(OP, operands(1, [600], cache), **NODE, **SLIDING | {"local_window_size": 256})
    session = mlx_session(model, device)
    with counting() as moved:
        run_in_place(session, feed)
    assert moved["copied_bytes"] < cache[0].nbytes / 8
    assert cache[0].any()


def test_a_cache_smaller_than_the_window_is_an_error(device):
    good, bad = (operands(1, [4], [rand(1, 2, rows, 16)] * 2) for rows in (4, 3))
    check_rejects(device, OP, good, bad, "cannot hold a window of 4", **NODE, **SLIDING)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("length", "totals", "held", "mode", "form"),
    [
        (5, [5, 5], 0, "PER_TENSOR", {}),
        (1, [8, 3], 12, "PER_CHANNEL", {"softcap": 2.0}),
        (4, [11], 7, "PER_CHANNEL", {"local_window_size": 3}),
    ],
)
@pytest.mark.parametrize("bits", CODES)
def test_integer_caches(device, dtype, bits, length, totals, held, mode, form):
    node, scales = quantized(bits, mode)
    codes = np.random.default_rng(0).integers(0, 256, (2, len(totals), 2, held, 2 * bits)).astype(CODES[bits])
    inputs = operands(length, totals, codes, scales, dtype=dtype)
    model, feed = node_model(OP, inputs, **NODE, **node, **form)
    want = cpu_session(model).run(None, feed)
    # The CPU provider leaves anything in the rows past a sequence's end.
    for cache, past in zip(want[1:], codes, strict=True):
        for entry, total in enumerate(totals):
            cache[entry, :, total:] = past[entry, :, total:]
    check_op(device, OP, inputs, want=want, **NODE, **node, **form)


def test_a_float8_cache(device):
    def rounded(x, scale):
        return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)

    node, scales = quantized(8)
    scales = {index: scale / 4 for index, scale in scales.items()}
    past = [rounded(rand(1, 2, 3, 16, seed=index), scale) for index, scale in scales.items()]
    inputs = operands(2, [5], past, scales)
    model, feed = node_model(OP, inputs, **NODE, **node)
    # NumPy cannot feed float8, so the model casts.
    subject = model.graph.node[0]
    for index in (3, 4):
        narrow = helper.make_node("Cast", [f"in{index}"], [f"past{index}"], to=TensorProto.FLOAT8E4M3FN)
        wide = helper.make_node("Cast", [f"present{index}"], [f"out{index - 2}"], to=TensorProto.FLOAT)
        subject.input[index], subject.output[index - 2] = f"past{index}", f"present{index}"
        model.graph.node.extend([narrow, wide])
    presents = [
        np.concatenate([old, rounded(by_head(new, 2), scale)], 2)
        for old, new, scale in zip(past, inputs[1:3], scales.values(), strict=True)
    ]
    y = attend(by_head(inputs[0], 4), presents[0] * scales[12], presents[1] * scales[13], causal(2, 5))
    assert_close(mlx_session(model, device).run(None, feed), [y.astype(np.float32), *presents])


def test_scales_for_other_heads_are_an_error(device):
    node, scales = quantized(8)
    cache = [np.ones((1, 2, 3, 16), np.int8)] * 2
    good, bad = (operands(1, [4], cache, scales | change) for change in ({}, {12: rand(16)}))
    check_rejects(device, OP, good, bad, "each channel", **NODE, **node)


def test_metal_copies_a_mostly_unused_cache_of_multi_head_attention():
    cache = [zeros_at((1, 2, 1024, 16), 64) for _ in "kv"]
    inputs = [*(rand(1, 1, 32, seed=seed) for seed in range(3)), None, None, None, *cache, i32([100])]
    model, feed = node_model("MultiHeadAttention", inputs, domain=MS, outputs=3, num_heads=2)
    session = mlx_session(model, "cpu_as_gpu")

    def copied_rows():
        with counting() as moved:
            run_in_place(session, feed, caches=("in6", "in7"))
        return moved["copied_bytes"] // (2 * cache[0][:, :, 0].nbytes)

    assert copied_rows() < 10
    assert 100 < copied_rows() < 110
