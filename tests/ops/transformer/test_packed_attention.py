"""Attention over sequences without padding. The CPU provider has neither operator, so NumPy answers."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from support.decoding import zeros_at
from support.harness import assert_close, counting, mlx_session, node_model, rand
from support.transformer import MS, attend, by_head, check_as, i32, pack, softmax, tables

HEADS = 4
SIZE = 16
PAGE = 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("form", ["separate", "packed", "biased"])
def test_packed_multi_head_attention(device, dtype, form):
    bounds = np.cumsum([0, 3, 3, 0, 5, 1])

    def reference(q, k, v, bias, offsets, _, score_bias):
        q, k, v = (q[:, :, part].reshape(12, -1) for part in range(3)) if k is None else (q, k, v)
        if bias is not None:
            q, k, v = (x + part for x, part in zip((q, k, v), np.split(bias, [64, 128]), strict=True))
        rows = []
        for entry, (start, end) in enumerate(itertools.pairwise(bounds)):
            mask = 0.0 if score_bias is None else score_bias[entry, :, : end - start, : end - start]
            if end > start:
                rows.append(attend(*(by_head(x[None, start:end], HEADS) for x in (q, k, v)), mask)[0])
        return [np.concatenate(rows)]

    parts = [rand(12, 64), rand(12, 64, seed=1), rand(12, 32)]
    parts = [rand(12, HEADS, 3, SIZE), None, None] if form == "packed" else parts
    bias, score_bias = (rand(160), rand(5, 1, 5, 5)) if form == "biased" else (None, None)
    inputs = [*parts, bias, np.zeros((5, 5), np.int32), i32(bounds), score_bias]
    check_as(
        device, dtype, "PackedMultiHeadAttention", inputs, reference=reference, domain=MS, num_heads=HEADS
    )


def stored(x, element):
    """Rows of whole codes as a cache holds them."""
    if element == "int4":
        return pack(x.astype(int) + 8, 4)
    if element == "float4e2m1":
        return pack(x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8), 4)
    return x.astype(element)


def nearest(x, element):
    if element == "float4e2m1":
        return np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
    most = {"int4": 7, "int8": 127}.get(element)
    return np.clip(np.round(x), -most - 1, most) if most else x.astype(np.float16).astype(np.float64)


def paged_case(extra=(), element="float16", packed=False, **node):
    """The inputs, attributes and outputs for three sequences, which add 1, 0 and 6 tokens."""
    is_latent = node.get("kv_cache_layout") == "LATENT"
    key_heads = 1 if is_latent else 2
    q, k, v = (
        rand(7, n * SIZE, seed=i, dtype=np.float16) for i, n in enumerate([HEADS, key_heads, key_heads])
    )
    scale = np.float32(1) if element == "float16" else np.abs(rand(key_heads, 1, SIZE)) / 8 + 0.25
    caches = [nearest(rand(8 * PAGE, key_heads, SIZE, seed=seed) * 2, element) for seed in (0, 1)]

    def as_inputs():
        return [stored(cache, element).reshape(8, PAGE, key_heads, -1) for cache in caches[: 2 - is_latent]]

    given = {0: np.concatenate([q, k, v], 1)} if packed else dict(enumerate([q, k, v][: 3 - is_latent]))
    given |= dict(enumerate(as_inputs(), 3)) | {5: i32([0, 1, 1, 7]), 6: i32([9, 2, 3])}
    given |= {7: i32([[5, 0, 7], [6, -1, -1], [1, 2, 4]])} | dict(extra)
    if element != "float16":
        given |= {14: scale, 15: scale}
        node |= {f"{part}_quant_type": "PER_CHANNEL" for part in "kv"}
        node |= {f"{part}_cache_dtype": element for part in "kv"}
        scale = scale[:, 0]

    sequences = np.array([0] + [2] * 6)
    positions = np.array([9, *range(3, 9)])
    q, k, v = (x.astype(np.float64).reshape(7, -1, SIZE) for x in (q, k, v))
    for x, gain in ((q, 12), (k, 13)):
        if gain in given:
            x *= given[gain] / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        if 8 in given:
            cosines, sines = (given[index][positions, None] for index in (8, 9))
            a, b = np.split(x[..., node.get("rotary_offset", 0) :], 2, -1)
            a[:], b[:] = a * cosines - b * sines, a * sines + b * cosines

    def slots(sequence, at):
        pages = given[7][sequence, at // PAGE]
        return np.where(pages < 0, -1, pages * PAGE + at % PAGE)

    written = given.get(10, slots(sequences, positions))
    for cache, new in zip(caches, (k, v), strict=True):
        cache[written[written >= 0]] = nearest(new / scale, element)[written >= 0]
    rows = []
    for query, sequence, position in zip(q, sequences, positions, strict=True):
        end = position + 1 if node.get("is_causal", 1) else positions[sequences == sequence].max() + 1
        seen = slots(sequence, np.arange(max(position + 1 - node.get("local_window_size", 99), 0), end))
        keys, values = (np.repeat(cache[seen[seen >= 0]] * scale, HEADS // key_heads, 1) for cache in caches)
        values = keys[..., : node["v_head_size"]] if is_latent else values
        scores = np.einsum("hd,khd->hk", query, keys) * node.get("scale", SIZE**-0.5)
        scores = np.tanh(scores / node["softcap"]) * node["softcap"] if "softcap" in node else scores
        sinks = given.get(11, np.full(HEADS, -np.inf))[:, None]
        rows.append(np.einsum("hk,khd->hd", softmax(np.hstack([scores, sinks]))[:, :-1], values).ravel())
    node |= {"domain": MS, "outputs": 3 - is_latent, "num_heads": HEADS, "kv_num_heads": key_heads}
    inputs = [given.get(index) for index in range(max(given) + 1)]
    return inputs, node, [np.array(rows, np.float16), *as_inputs()]


def paged_model(inputs, node):
    """ONNX Runtime needs the caches' ranks, and the width of packed queries."""
    model, feed = node_model("PagedAttention", inputs, **node)
    for value in model.graph.input:
        shape = feed[value.name].shape
        value.type.tensor_type.shape.dim.add()
        for size in shape[1:]:
            value.type.tensor_type.shape.dim.add(**{"dim_value": size} if value.name == "in0" else {})
    return model, feed


def rotary(pairs):
    return {index: table.astype(np.float16) for index, table in enumerate(tables(12, pairs), 8)}


GAINS = {index: 1 + rand(SIZE, seed=index, dtype=np.float16) / 8 for index in (12, 13)}
PAGED = {
    "plain": {},
    "packed rotary": {"packed": True, "extra": rotary(8) | GAINS, "do_rotary": 1},
    "window": {"local_window_size": 3, "extra": {7: i32([[99, 0, 7], [6, -1, -1], [1, 2, 4]])}},
    "unmapped": {"extra": {7: i32([[5, -1, 7], [6, -1, -1], [1, -1, 4]])}},
    "sinks": {"softcap": 2.0, "extra": {11: rand(HEADS, dtype=np.float16)}},
    "bidirectional": {"is_causal": 0, "local_window_size": 5},
    "slots": {"extra": {10: i32([29, -1, 8, 9, 13, -1, 16]), 16: i32([0, 0])}},
    "latent": {
        **{"kv_cache_layout": "LATENT", "v_head_size": 8, "scale": 0.2},
        **{"extra": rotary(4), "do_rotary": 1, "rotary_offset": 8},
    },
    **{element: {"element": element} for element in ("int8", "int4", "float4e2m1")},
}


@pytest.mark.parametrize("form", PAGED)
def test_paged_attention(device, form):
    inputs, node, want = paged_case(**PAGED[form])
    model, feed = paged_model(inputs, node)
    assert_close(mlx_session(model, device).run(None, feed), want, 8e-3)


@pytest.mark.parametrize("offset", [64, 4])
def test_shared_pages_are_neither_copied_nor_read_unless_in_use(device, offset):
    inputs, node, want = paged_case()
    for index in (3, 4):
        pool = zeros_at((1024, PAGE, 2, SIZE // 2), offset).view(np.float16)
        pool[:8], pool[8:] = inputs[index], np.nan
        inputs[index] = pool
    model, feed = paged_model(inputs, node)
    session = mlx_session(model, device)
    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_input(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("out0")
    for name, x in zip(("out1", "out2"), inputs[3:5], strict=True):
        binding.bind_output(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    with counting() as moved:
        session.run_with_iobinding(binding)
    assert_close([binding.get_outputs()[0].numpy(), inputs[3][:8], inputs[4][:8]], want, 8e-3)
    assert moved["copied_bytes"] < inputs[3].nbytes / 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in5": i32([0, 2, 1, 7])}, "cumulative"),
        ({"in6": i32([-1, 2, 3])}, "past_seqlens"),
        ({"in6": i32([12, 2, 3])}, "longer than its row"),
        ({"in7": i32([[8, 0, 7]] * 3)}, "block 8"),
        ({"in10": i32([32] * 7)}, "slot 32"),
        ({"in3": rand(8, PAGE, 1, SIZE, dtype=np.float16)}, "does not fit"),
    ],
)
def test_bad_pages_are_an_error(device, change, message):
    inputs, node, want = paged_case(**PAGED["slots"])
    model, feed = paged_model(inputs, node)
    session = mlx_session(model, device)
    with pytest.raises(Exception, match=rf'node "subject".*{message}'):
        session.run(None, feed | change)
    assert_close(session.run(None, feed), want, 8e-3)
