"""The standard's Attention, ONNX Runtime's Attention and MultiHeadAttention, and TensorScatter."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.harness import check_op, check_rejects, i64, node_model, rand
from support.transformer import MS, attend, by_head, causal, check_as, each_float, i32

KEPT = rand(2, 1, 3, 5) > 0
KEPT[0, 0, 1] = False
PAST = {4: rand(2, 2, 4, 8, seed=4), 5: rand(2, 2, 4, 8, seed=5)}


def with_extra(inputs, extra):
    return inputs + [extra.get(index) for index in range(len(inputs), max(extra, default=0) + 1)]


@each_float
@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ({}, {}),
        ({}, {"is_causal": 1, "scale": 0.25}),
        ({3: KEPT}, {}),
        ({3: np.where(KEPT, rand(3, 5), -np.inf).astype(np.float32)}, {"is_causal": 1}),
        ({3: rand(3, 4)}, {"softcap": 2.0}),
        (PAST, {"is_causal": 1, "outputs": 3}),
        (PAST, {"is_causal": 1, "left_window_size": 2, "outputs": 3}),
        ({}, {"left_window_size": 0, "right_window_size": 1}),
        ({6: i64([5, 2])}, {"is_causal": 1}),
        ({6: i64([0, 4])}, {}),
        *(
            (
                {3: KEPT[..., :4]},
                {"softcap": 2.0, "is_causal": 1, "outputs": 4, "qk_matmul_output_mode": mode},
            )
            for mode in (1, 2, 3)
        ),
    ],
)
def test_standard_attention(device, dtype, extra, attributes):
    def reference(*inputs):
        model, feed = node_model("Attention", inputs, opset=25, **attributes)
        return ReferenceEvaluator(model).run(None, feed)

    inputs = with_extra([rand(2, 4, 3, 8), rand(2, 2, 5, 8), rand(2, 2, 5, 8, seed=1)], extra)
    check_as(device, dtype, "Attention", inputs, reference=reference, opset=25, **attributes)


@each_float
def test_standard_attention_splits_heads(device, dtype):
    inputs = [rand(2, 3, 32), rand(2, 5, 16), rand(2, 5, 12)]
    check_as(device, dtype, "Attention", inputs, opset=23, q_num_heads=4, kv_num_heads=2)


def test_standard_attention_rejects_bad_input(device):
    good = [rand(2, 4, 3, 8), rand(2, 2, 5, 8), rand(2, 2, 5, 8), None, None, None, i64([5, 2])]
    check_rejects(device, "Attention", good, [*good[:6], i64([6, 2])], "nonpad_kv_seqlen", opset=24)
    check_rejects(device, "Attention", good, [rand(2, 3, 3, 8), *good[1:]], "do not fit together", opset=24)


def padding_masks(keys):
    return {
        "none": None,
        "ends": i32([keys, 2]),
        "ends and starts": i32([keys, 3, 2, 1]),
        "by key": i32(np.arange(keys) < [[keys], [2]]),
        "all hidden": i32(np.arange(keys) < [[keys], [0]]),
        "by query": i32(rand(2, 3, keys) > -1),
    }


@each_float
@pytest.mark.parametrize("mask", padding_masks(3))
@pytest.mark.parametrize("form", ["plain", "causal past", "bias", "narrow values"])
def test_projecting_attention(device, dtype, form, mask):
    keys = 7 if form == "causal past" else 3
    width = 40 if form == "narrow values" else 48
    extra, attributes = {
        "plain": ({}, {"outputs": 2}),
        "causal past": ({4: rand(2, 2, 2, 4, 8)}, {"unidirectional": 1, "outputs": 2}),
        "bias": ({5: rand(1, 2, 3, 3)}, {"scale": 0.5}),
        "narrow values": ({}, {"qkv_hidden_sizes": [16, 16, 8]}),
    }[form]
    inputs = with_extra([rand(2, 3, 12), rand(12, width) / 4, rand(width), padding_masks(keys)[mask]], extra)
    # A smaller filter than the default keeps float32's digits in a row that is all hidden.
    node = {"domain": MS, "num_heads": 2, "mask_filter_value": -64.0, **attributes}
    check_as(device, dtype, "Attention", inputs, weights=[1, 2], slack=6 if form == "bias" else 1, **node)


@each_float
def test_projecting_attention_with_a_fixed_cache(device, dtype):
    def reference(x, weights, bias, _, past, *__):
        q, k, v = (by_head(part, 2) for part in np.split(x @ weights + bias, 3, -1))
        past[:, :, :, 4:7] = k, v
        return attend(q, *past[:, :, :, :7], causal(3, 7)), past

    inputs = [rand(2, 3, 12), rand(12, 48) / 4, rand(48), None, rand(2, 2, 2, 9, 8), None, i32([4])]
    node = {"domain": MS, "outputs": 2, "num_heads": 2, "unidirectional": 1, "past_present_share_buffer": 1}
    check_as(device, dtype, "Attention", inputs, reference=reference, **node)


@each_float
@pytest.mark.parametrize("mask", ["none", "ends", "by key", "by query"])
@pytest.mark.parametrize("form", ["cross", "causal past", "by head", "scores"])
def test_multi_head_attention(device, dtype, form, mask):
    past = {6: rand(2, 2, 4, 8), 7: rand(2, 2, 4, 8, seed=1)}
    keys, k, v, extra, attributes = {
        "cross": (5, rand(2, 5, 16), rand(2, 5, 8), {3: rand(40), 5: rand(2, 1, 3, 5)}, {"scale": 0.25}),
        "causal past": (
            7,
            rand(2, 3, 16, seed=1),
            rand(2, 3, 16, seed=2),
            past,
            {"unidirectional": 1, "outputs": 3},
        ),
        "by head": (5, rand(2, 2, 5, 8), rand(2, 2, 5, 8, seed=1), {3: rand(48)}, {}),
        "scores": (7, rand(2, 3, 16, seed=1), rand(2, 3, 16, seed=2), past, {"outputs": 4}),
    }[form]
    inputs = with_extra([rand(2, 3, 16), k, v], {**extra, 4: padding_masks(keys)[mask]})
    check_as(device, dtype, "MultiHeadAttention", inputs, domain=MS, num_heads=2, **attributes)


@each_float
def test_multi_head_attention_unpacks(device, dtype):
    def members(packed):
        return packed.transpose(3, 0, 2, 1, 4)

    node = {"domain": MS, "num_heads": 2}
    together = [rand(2, 3, 2, 3, 8)]
    apart = [rand(2, 3, 16), rand(2, 5, 2, 2, 8)]
    check_as(device, dtype, "MultiHeadAttention", together, reference=lambda x: [attend(*members(x))], **node)
    check_as(
        device,
        dtype,
        "MultiHeadAttention",
        apart,
        reference=lambda q, x: [attend(by_head(q, 2), *members(x))],
        **node,
    )


@each_float
def test_multi_head_attention_with_a_fixed_cache(device, dtype):
    def reference(q, k, v, _, __, ___, keys, values, ____):
        keys[:, :, 4:5] = by_head(k, 2)
        values[:, :, 4:5] = by_head(v, 2)
        return attend(by_head(q, 2), keys[:, :, :5], values[:, :, :5]), keys, values

    cache = {6: rand(2, 2, 9, 8), 7: rand(2, 2, 9, 8, seed=1), 8: i32([4])}
    inputs = with_extra([rand(2, 1, 16, seed=seed) for seed in range(3)], cache)
    check_as(
        device, dtype, "MultiHeadAttention", inputs, reference=reference, domain=MS, num_heads=2, outputs=3
    )


def test_a_mask_of_another_length_is_an_error(device):
    good = [rand(2, 3, 16), rand(2, 5, 16), rand(2, 5, 16), None, padding_masks(5)["by key"]]
    bad = [*good[:4], padding_masks(4)["by key"]]
    check_rejects(device, "MultiHeadAttention", good, bad, "the mask", domain=MS, num_heads=2)


@each_float
@pytest.mark.parametrize(
    ("positions", "mode"), [(None, "linear"), ([3, 3, 0], "linear"), ([4, 17, 1], "circular")], ids=str
)
def test_tensor_scatter(device, dtype, positions, mode):
    inputs = [rand(3, 2, 6, 4), rand(3, 2, 3, 4), positions and i64(positions)]
    check_as(device, dtype, "TensorScatter", inputs, weights=[0], opset=24, mode=mode)


@pytest.mark.parametrize("length", [0, 2, 6])
def test_tensor_scatter_takes_integers_and_any_axis(device, length):
    inputs = [
        rand(2, 6, 3, 2, dtype=np.int64) << 40,
        rand(2, length, 3, 2, dtype=np.int64),
        i64([0, 6 - length]),
    ]
    check_op(device, "TensorScatter", inputs, opset=24, axis=1)


@pytest.mark.parametrize("position", [-1, 4, 2**63 - 1])
def test_tensor_scatter_rejects_a_write_outside_the_cache(device, position):
    good = [rand(1, 6, 4), rand(1, 3, 4), i64([3])]
    check_rejects(device, "TensorScatter", good, [*good[:2], i64([position])], "no room", opset=24)
