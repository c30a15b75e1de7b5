import numpy as np
import pytest

from support.harness import (
    assert_close,
    check_rejects,
    counting,
    cpu_session,
    i64,
    mlx_session,
    node_model,
    rand,
)
from support.transformer import MS, attend, by_head, causal, check_as, each_float, i32, tables

OP = "GroupQueryAttention"
HEADS = 4
KEY_HEADS = 2


def case(length, totals, held, *, size=16, packed=False, pairs=0, extra=None, **attributes):
    """`length` new tokens bring each sequence to its total, in a cache with `held` rows."""
    batch = len(totals)
    parts = [
        rand(batch, length, heads * size, seed=i) for i, heads in enumerate([HEADS, KEY_HEADS, KEY_HEADS])
    ]
    inputs = [np.concatenate(parts, -1), None, None] if packed else parts
    inputs += [None if held is None else rand(batch, KEY_HEADS, held, size, seed=seed) for seed in (3, 4)]
    inputs += [i32(totals) - 1, i32(max(*totals, length)), *(tables(40, pairs) if pairs else [None, None])]
    for index, value in (extra or {}).items():
        inputs += [None] * (index + 1 - len(inputs))
        inputs[index] = value
    node = {"domain": MS, "outputs": 3, "num_heads": HEADS, "kv_num_heads": KEY_HEADS}
    return inputs, node | ({"do_rotary": 1} if pairs else {}) | attributes


def in_use(totals, counts=None):
    """Rows of the cache past a sequence's end are unspecified, and so are the outputs of padding."""

    def defined(outputs):
        y, keys, values, *scores = outputs
        rows = [y[entry, :count] for entry, count in enumerate(counts or totals)]
        caches = [x[entry, :, :total] for x in (keys, values) for entry, total in enumerate(totals)]
        return [*rows, *caches, *scores, np.array(keys.shape)]

    return defined


STEPS = {
    "prompt": (5, [5, 5], 0),
    "no past": (5, [5], None),
    "padded prompts": (6, [6, 2, 2], 12),
    "growing": (1, [8, 8], 7),
    "growing unequal": (1, [8, 3], 7),
    "fixed": (1, [8, 3, 3], 12),
    "chunk": (4, [11], 7),
    "chunk in fixed": (4, [11], 12),
}
FORMS = {
    "plain": {},
    "packed rotary": {"packed": True, "pairs": 8},
    "interleaved partial": {"size": 64, "pairs": 16, "rotary_interleaved": 1, "scale": 0.1},
    "window": {"local_window_size": 3},
    "empty window": {"local_window_size": 0},
    "softcap": {"softcap": 2.0, "local_window_size": 4},
    "sinks": {"extra": {11: rand(HEADS)}},
    "smooth softcap": {"smooth_softmax": 1, "softcap": 3.0},
    "bidirectional": {"causal": 0},
    "other tables": {"pairs": 8, "extra": {7: np.cos(rand(40, 8)), 8: np.sin(rand(40, 8))}},
}


@each_float
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("step", STEPS)
def test_each_form_at_each_kind_of_step(device, dtype, step, form):
    inputs, node = case(*STEPS[step], **FORMS[form])
    check_as(device, dtype, OP, inputs, weights=[7, 8], defined=in_use(STEPS[step][1]), **node)


@each_float
@pytest.mark.parametrize("step", ["prompt", "fixed", "chunk"])
@pytest.mark.parametrize("shared", [False, True])
def test_bias_and_position_ids(device, dtype, step, shared):
    length, totals, held = STEPS[step]
    bias = rand(*((1, 1) if shared else (len(totals), HEADS)), length, max(totals))
    positions = np.random.default_rng(0).integers(0, 30, (len(totals), length))
    inputs, node = case(length, totals, held, pairs=8, extra={9: positions, 10: bias}, local_window_size=6)
    check_as(device, dtype, OP, inputs, weights=[7, 8], defined=in_use(totals), **node)


@each_float
def test_padded_chunks(device, dtype):
    totals = [9, 3, 5]
    counts = [4, 3, 0]
    inputs, node = case(4, totals, 12, pairs=8, extra={16: i32(counts)})
    check_as(device, dtype, OP, inputs, weights=[7, 8], defined=in_use(totals, counts), **node)


@each_float
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("form", ["plain", "softcap"])
def test_scores_output(device, dtype, stage, form):
    inputs, node = case(*STEPS["chunk in fixed"], outputs=4, qk_output=stage, **FORMS[form])
    check_as(device, dtype, OP, inputs, defined=in_use([11]), **node)


@each_float
def test_a_layer_may_read_the_cache_of_another(device, dtype):
    inputs, node = case(1, [8], 8, pairs=8)
    inputs[1:3] = (x[:, :0] for x in inputs[1:3])
    check_as(device, dtype, OP, inputs, weights=[7, 8], **node)


@each_float
def test_normalized_heads(device, dtype):
    def reference(q, k, v, *rest):
        q, k = (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
            for x, gain in zip([by_head(q, HEADS), by_head(k, KEY_HEADS)], rest[-2:], strict=True)
        )
        return attend(q, k, by_head(v, KEY_HEADS), causal(5, 5)), k, by_head(v, KEY_HEADS)

    inputs, node = case(*STEPS["prompt"], extra={14: rand(16), 15: rand(16, seed=1)})
    check_as(device, dtype, OP, inputs, reference=reference, **node)


@pytest.mark.parametrize("size", [16, 64])
def test_scores_past_float16(device, size):
    inputs, node = case(*STEPS["prompt"], size=size)
    inputs[0], inputs[1] = inputs[0] * 400, inputs[1] * 400
    check_as(device, np.float16, OP, inputs, **node)


def test_unused_rows_may_hold_anything(device):
    inputs, node = case(*STEPS["fixed"])
    model, feed = node_model(OP, inputs, **node)
    want = cpu_session(model).run(["out0"], feed)
    for cache in inputs[3:5]:
        cache[0, :, 7:] = cache[1:, :, 2:] = np.nan
    assert_close(mlx_session(model, device).run(["out0"], feed), want)


@pytest.mark.parametrize(("changed", "kernels"), [(False, 4), (True, 5)])
def test_rope_is_fused_only_if_all_of_the_table_matches(changed, kernels):
    cosines, sines = tables(4096, 16)
    sines[3000, 7] += 0.01 * changed
    positions = {7: cosines, 8: sines, 9: i64([[3000]])}
    inputs, node = case(1, [8], 7, size=64, packed=True, pairs=16, extra=positions)
    model, feed = node_model(OP, inputs, constant=[7, 8], **node)
    session = mlx_session(model, "cpu_as_gpu")
    with counting() as moved:
        got = session.run(None, feed)
    assert_close(got, cpu_session(model).run(None, feed), 5e-4)
    assert moved["kernels"] <= kernels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({5: i32([12])}, "seqlens_k"),
        ({5: i32([-1])}, "seqlens_k"),
        ({5: i32([7, 7])}, "a length for each"),
        ({5: i32([20]), 6: i32(21)}, "does not hold"),
        ({6: i32(0)}, "total_sequence_length"),
        ({3: rand(1, 3, 7, 16)}, "does not fit"),
        ({7: tables(4, 8)[0], 8: tables(4, 8)[1]}, "positions"),
    ],
)
def test_bad_input_is_an_error(device, change, message):
    good, node = case(1, [8], 7, pairs=8)
    check_rejects(device, OP, good, case(1, [8], 7, pairs=8, extra=change)[0], message, **node)
