"""ONNX Runtime's `CausalConvWithState`. test_conv.py has the standard's."""

import numpy as np
import pytest

from support.harness import check_op, check_rejects, cpu_session, node_model, rand
from support.transformer import MS, check_as, each_float

OP = "CausalConvWithState"
NODE = {"domain": MS, "outputs": 2}


def plain(x, past):
    model, feed = node_model(OP, [x, rand(6, 1, 3), None, past], **NODE)
    return cpu_session(model).run(None, feed)


@each_float
@pytest.mark.parametrize(("length", "dilation", "has_past"), [(1, 1, True), (7, 2, True), (2, 1, False)])
@pytest.mark.parametrize("last", [0, 1])
def test_layouts(device, dtype, last, length, dilation, has_past):
    x, past = (rand(2, n, 2, 3) if last else rand(2, 6, n) for n in (length, 3 * dilation))
    inputs = [x, rand(6, 1, 4), rand(6), past if has_past else None]
    node = {"channels_last": last, "dilation": dilation, "activation": "silu"}
    check_as(device, dtype, OP, inputs, weights=[1, 2], slack=2, **NODE, **node)


@pytest.mark.parametrize("length", [1, 5])
def test_a_window_holds_the_state_after_each_last_token(device, length):
    x, past = rand(2, 6, length), rand(2, 6, 2)
    ends = range(length - 1, length + 1)
    states = [plain(x[..., :end].copy(), past)[1] if end else 0 * past for end in ends]
    inputs = [x, rand(6, 1, 3), None, np.stack([past * np.nan, past])]
    check_op(device, OP, inputs, want=[plain(x, past)[0], np.stack(states)], state_window=2, **NODE)


def test_a_slice_of_the_channels_with_a_longer_state(device):
    x, past = rand(2, 3, 10), rand(2, 6, 5)
    ours = x[..., 1:7]
    y, _ = plain(ours.swapaxes(1, 2).copy(), past[..., 3:].copy())
    state = np.concatenate([past, ours.swapaxes(1, 2)], 2)[..., 3:]
    want = [y.swapaxes(1, 2), state, np.pad(ours, [(0, 0), (0, 1), (0, 0)])]
    node = {"channels_last": 1, "state_channels_last": 0, "state_length": 5, "state_update_capacity": 4}
    node |= {"input_channel_offset": 1, "input_channels": 6, "outputs": 3, "domain": MS}
    check_op(device, OP, [x, rand(6, 1, 3), None, past], want=want, **node)


def test_a_state_of_another_length_is_an_error(device):
    good = [rand(2, 6, 4), rand(6, 1, 3), None, rand(2, 6, 2)]
    check_rejects(device, OP, good, [*good[:3], rand(2, 6, 3)], "past state", **NODE)
