"""The convolution and the linear attention of a hybrid decoder, for sequences without padding."""

import numpy as np
import pytest

from support.harness import check_op, check_rejects, rand
from support.transformer import MS, i32

NODE = {"domain": MS, "outputs": 2}
BOUNDS = i32([0, 1, 2, 9, 12])
QWEN = {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("dilation", "activation"), [(1, "silu"), (2, "none")])
def test_convolution(device, dtype, dilation, activation):
    x, weights, bias, past = (
        rand(*dims, dtype=dtype) for dims in [(12, 6), (6, 1, 3), (6,), (4, 6, 2 * dilation)]
    )
    inputs = [x, weights, BOUNDS, bias, past]
    check_op(device, "VarlenCausalConvWithState", inputs, dilation=dilation, activation=activation, **NODE)


def delta_net(tokens=(12,), bounds=BOUNDS, by_key=False, packed=False, dtype=np.float32):
    parts = [rand(*tokens, *dims, seed=i, dtype=dtype) for i, dims in enumerate([(2, 8), (2, 8), (4, 5)])]
    if packed:
        parts = [np.concatenate([x.reshape(*tokens, -1) for x in parts], -1), None, None]
    decays = (4, 8) if by_key else (4,)
    gates = [rand(*tokens, *decays), rand(*tokens, 4, seed=1)]
    return [*parts, bounds, *gates, rand(4, 4, 5, 8), rand(4) - 1, rand(*decays, seed=1)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("form", "node"),
    [
        ({"packed": True}, QWEN),
        ({"bounds": i32([0, 0, 6, 12, 12])}, QWEN),
        ({"bounds": None}, QWEN | {"scale": 0.5}),
        ({"tokens": (4, 1), "bounds": None}, QWEN),
        ({"by_key": True}, QWEN | {"gate_activation": "sigmoid", "gate_lower_bound": -2.0}),
    ],
)
def test_gated_delta_net(device, dtype, form, node):
    check_op(device, "GatedDeltaNet", delta_net(**form, dtype=dtype), **NODE, **node)


def test_the_linear_rule_from_no_state(device):
    check_op(device, "GatedDeltaNet", delta_net()[:4], update_rule="linear", **NODE)


@pytest.mark.parametrize(
    ("index", "bad", "message"),
    [
        (3, i32([0, 5, 2, 9, 12]), "cumulative"),
        (4, rand(12, 3), "heads"),
        (6, rand(3, 4, 5, 8), "initial state"),
    ],
)
def test_bad_input_is_an_error(device, index, bad, message):
    good = delta_net()
    check_rejects(
        device, "GatedDeltaNet", good, [*good[:index], bad, *good[index + 1 :]], message, **NODE, **QWEN
    )
