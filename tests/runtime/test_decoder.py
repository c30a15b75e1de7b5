"""A small generated decoder: its answers with each kind of cache, and what a step costs."""

import numpy as np
import pytest

import ort_mlx
from support.decoding import HEAD_SIZE, KEY_HEADS, VOCABULARY, Decoding, small_decoder
from support.harness import assert_close, counting, cpu_session, mlx_session

ROW_BYTES = 4 * KEY_HEADS * HEAD_SIZE
# A capacity and an offset in a page, by how new rows reach the buffer where Metal's rules apply.
SHARED = {"in place": (512, 64), "wrapped": (511, 8192), "out of reach": (512, 4)}


def prompt(batch, length):
    return np.random.default_rng(length).integers(0, VOCABULARY, (batch, length))


def pair(device, form, capacity, offset, batch=1):
    model = small_decoder(form=form)
    return [
        Decoding(session, capacity, batch, offset)
        for session in (mlx_session(model, device), cpu_session(model))
    ]


def step_both(decodings, ids, mask=None):
    got, want = (decoding.step(ids, mask) for decoding in decodings)
    kept = np.ones(np.shape(ids), bool) if mask is None else mask
    assert_close([got[kept]], [want[kept]], 2e-4)


@pytest.mark.parametrize(
    ("form", "cache"),
    [
        *((form, cache) for form in ("packed", "separate", "standard") for cache in SHARED.values()),
        ("packed", (0, 0)),
        ("separate", (0, 0)),
    ],
    ids=str,
)
def test_a_conversation_with_a_rewind(device, form, cache):
    decodings = pair(device, form, *cache)
    for length in (9, 1, 1, 5, 1):
        step_both(decodings, prompt(1, length))
    for decoding in decodings:
        decoding.rewind(6)
    for length in (2, 1):
        step_both(decodings, prompt(1, length))
    ours, theirs = ([cache[:, :, :9] for cache in decoding.caches.values()] for decoding in decodings)
    assert_close(ours, theirs, 2e-4)


@pytest.mark.parametrize("cache", [*SHARED.values(), (0, 0)], ids=str)
def test_unequal_prompts_that_are_reordered(device, cache):
    decodings = pair(device, "packed", *cache, batch=3)
    step_both(decodings, prompt(3, 7), np.arange(7) < [[7], [2], [4]])
    for order in ([0, 1, 2], [2, 0, 0], [1, 0, 2]):
        for decoding in decodings:
            decoding.reorder(order)
        step_both(decodings, prompt(3, 1))


@pytest.mark.parametrize("cache", SHARED)
def test_a_past_that_is_not_shared_is_left_alone(device, cache):
    ours, theirs = pair(device, "packed", *SHARED[cache])
    past = ours.caches
    ours.is_shared = False
    step_both([ours, theirs], prompt(1, 5))
    assert not any(array.any() for array in past.values())
    assert_close(list(ours.caches.values()), list(theirs.caches.values()), 2e-4)


def cost_of_a_step(layers, form, capacity, offset, tokens=300):
    """The counters' changes, and the bytes copied for the caches. The mask is too long to count as small."""
    decoding = Decoding(mlx_session(small_decoder(layers, form), "cpu_as_gpu"), capacity, offset=offset)
    decoding.step(prompt(1, tokens))
    ort_mlx.reset_peak_memory()
    resting = ort_mlx.memory_stats()["active_bytes"]
    with counting() as moved:
        logits = decoding.step([[5]])
    moved["cache_bytes"] = moved["copied_bytes"] - logits.nbytes - decoding.mask.nbytes - 8
    peak = ort_mlx.memory_stats()["peak_bytes"] - resting
    return moved | {"peak_bytes": peak}


@pytest.mark.parametrize("cache", [SHARED["in place"], SHARED["wrapped"], (0, 0)], ids=str)
@pytest.mark.parametrize(("form", "kernels"), [("packed", 13), ("separate", 14)])
def test_a_step_launches_few_kernels_and_reads_nothing_back(form, kernels, cache):
    one, three = (cost_of_a_step(layers, form, *cache) for layers in (1, 3))
    assert three["kernels"] - one["kernels"] <= 2 * kernels
    # The embedding, the first norm and the logits.
    assert one["kernels"] <= kernels + 3
    assert three["read_backs"] == 0


@pytest.mark.parametrize("form", ["packed", "standard"])
@pytest.mark.parametrize(("cache", "rows"), [("in place", 0), ("wrapped", 1), ("out of reach", 302)])
def test_a_step_never_pays_for_the_capacity(form, cache, rows):
    capacity, offset = SHARED[cache]
    small, large = (cost_of_a_step(2, form, capacity + more, offset) for more in (0, 1 << 16))
    assert small["cache_bytes"] == 4 * rows * ROW_BYTES
    # Attention says how few rows it uses, so those are copied and Metal wraps nothing.
    assert large["cache_bytes"] == 4 * 302 * ROW_BYTES
    assert (small["evaluations"], small["read_backs"]) == (large["evaluations"], 0)
    assert large["peak_bytes"] < 4096 * ROW_BYTES


def test_a_cache_that_fills_up_and_is_rewound_keeps_its_rows(device):
    """On Metal it goes from being copied to being wrapped, and back."""
    decodings = pair(device, "packed", 64, 64)
    for length in (3, 1, 12, 1, 1, 30, 1):
        step_both(decodings, prompt(1, length))
    for decoding in decodings:
        decoding.rewind(4)
    for _ in range(3):
        step_both(decodings, prompt(1, 1))


def test_a_deep_model_updates_in_place_while_the_device_is_behind(device):
    decoding = Decoding(mlx_session(small_decoder(12), device), 512)
    with counting() as moved:
        logits = decoding.step(prompt(1, 64))
    assert moved["evaluations"] > 2
    assert moved["copied_bytes"] <= logits.nbytes + 2 * decoding.mask.nbytes


def test_a_growing_cache_is_copied_out_once():
    assert cost_of_a_step(2, "packed", 0, 0)["cache_bytes"] == 4 * 301 * ROW_BYTES


def test_a_first_prompts_cache_does_not_keep_the_projections_alive(device):
    def peak(layers):
        decoding = Decoding(mlx_session(small_decoder(layers), device))
        ort_mlx.reset_peak_memory()
        resting = ort_mlx.memory_stats()["active_bytes"]
        decoding.step(prompt(1, 512))
        return ort_mlx.memory_stats()["peak_bytes"] - resting

    # The packed projection and its rotation are 3.5 times the size of a layer's keys and values.
    assert peak(48) - peak(8) < 2 * 40 * 2 * 512 * ROW_BYTES


def test_a_failed_step_leaves_the_conversation_usable(device):
    ours, theirs = pair(device, "packed", 8, 64)
    step_both([ours, theirs], prompt(1, 6))
    with pytest.raises(Exception, match="index"):
        ours.step([[VOCABULARY]])
    ours.rewind(6)
    with pytest.raises(Exception, match=r"(?i)shape"):
        ours.step(prompt(1, 3))
    ours.rewind(6)
    step_both([ours, theirs], prompt(1, 2))
