import numpy as np
import pytest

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
from support.transformer import MS, check_as, each_float, typed_model

OP = "LinearAttention"
RULES = ["linear", "gated", "delta", "gated_delta"]


def case(length, rule="gated_delta", heads=(2, 2, 2), sizes=(8, 4), by_key=False, batch=2, **attributes):
    """`heads` counts the queries', the keys' and the states."""
    query_heads, key_heads, states = heads
    key_size, value_size = sizes
    keys = rand(batch, length, key_heads, key_size, seed=1)
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    decays = -np.abs(rand(batch, length, states * (key_size if by_key else 1), seed=3)) / 4
    inputs = [
        rand(batch, length, query_heads * key_size),
        keys.reshape(batch, length, key_heads * key_size),
        rand(batch, length, states * value_size, seed=2),
        rand(batch, states, key_size, value_size),
        decays if "gated" in rule else None,
        1 / (1 + np.exp(rand(batch, length, states, seed=4))) if "delta" in rule else None,
    ]
    node = {"domain": MS, "outputs": 2, "q_num_heads": query_heads, "kv_num_heads": states}
    return inputs, node | {"update_rule": rule} | attributes


@pytest.mark.parametrize("length", [1, 5, 150])
@pytest.mark.parametrize(
    ("rule", "by_key"), [*((rule, False) for rule in RULES), ("gated", True), ("gated_delta", True)]
)
def test_each_rule(device, rule, by_key, length):
    inputs, node = case(length, rule, by_key=by_key)
    check_op(device, OP, inputs, tolerance=1e-4, constant=(), **node)


@each_float
@pytest.mark.parametrize("length", [1, 19])
@pytest.mark.parametrize("heads", [(4, 2, 2), (2, 2, 4), (4, 1, 2)], ids=str)
def test_shared_heads(device, dtype, heads, length):
    inputs, node = case(length, heads=heads, by_key=heads[1] == 1, scale=0.5)
    inputs[5] = inputs[5][..., :1].copy() if heads[1] == 1 else inputs[5]
    check_as(device, dtype, OP, inputs, **node)


def test_a_prompt_of_many_chunks_without_a_past(device):
    inputs, node = case(300, by_key=True, batch=1)
    inputs[3] = None
    check_op(device, OP, inputs, tolerance=1e-4, constant=(), **node)


@pytest.mark.parametrize("length", [0, 3])
def test_nothing_to_do(device, length):
    inputs, node = case(length, batch=2 if length == 0 else 0)
    check_op(device, OP, inputs, want=[inputs[2], inputs[3]], constant=(), **node)


def test_the_standards_operator(device):
    inputs, node = case(7)
    model, feed = node_model(OP, inputs, **node)
    check_op(
        device, OP, inputs, want=cpu_session(model).run(None, feed), **node | {"domain": "", "opset": 27}
    )


def test_repeated_keys_and_abrupt_decays_stay_accurate(device):
    inputs, node = case(128)
    inputs[1][:] = inputs[1][:, :1]
    inputs[5][:] = 0.999
    inputs[4] *= 1e-2
    inputs[4][:, 70] = -1e6
    inputs[4][:, 100] = -np.inf
    check_op(device, OP, inputs, tolerance=1e-4, constant=(), **node)


@pytest.mark.parametrize("length", [1, 2, 9])
def test_a_window_holds_the_state_after_each_last_token(device, length):
    inputs, node = case(length)
    plain = cpu_session(node_model(OP, inputs, **node)[0])

    def after(count):
        prefix = [x if index == 3 else x[:, :count].copy() for index, x in enumerate(inputs)]
        return plain.run(None, node_model(OP, prefix, **node)[1])

    states = [after(end)[1] if end > 0 else 0 * inputs[3] for end in range(length - 2, length + 1)]
    want = [after(length)[0], np.stack(states)]
    inputs[3] = np.stack([inputs[3] * np.nan, inputs[3] * np.nan, inputs[3]])
    check_op(device, OP, inputs, want=want, state_window=3, constant=(), **node)


def test_a_prompt_is_not_taken_a_token_at_a_time(device):
    inputs, node = case(512, batch=1)
    model, feed = node_model(OP, inputs, **node)
    session = mlx_session(model, device)
    with counting() as moved:
        session.run(None, feed)
    assert moved["kernels"] < 512 / 3


@pytest.mark.parametrize("offset", [64, 4])
@pytest.mark.parametrize("rule", RULES)
def test_a_shared_state_is_updated_in_place(device, rule, offset):
    """Under `cpu_as_gpu`, formulas overwrite only operands of over a megabyte."""
    inputs, node = case(1, rule, sizes=(384, 384), batch=1)
    model, _ = typed_model(OP, inputs, np.float32, **node)
    session = mlx_session(model, device)
    reference = cpu_session(model)
    state = zeros_at(inputs[3].shape, offset)
    expected = state.copy()
    for length in (3, 1, 1):
        feed = node_model(OP, case(length, rule, sizes=(384, 384), batch=1)[0], **node)[1]
        want, expected = reference.run(None, feed | {"in3": expected})
        binding = session.io_binding()
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        binding.bind_input("in3", "cpu", 0, state.dtype, state.shape, state.ctypes.data)
        binding.bind_output("out0")
        binding.bind_output("out1", "cpu", 0, state.dtype, state.shape, state.ctypes.data)
        with counting() as moved:
            session.run_with_iobinding(binding)
        assert_close([binding.get_outputs()[0].numpy(), state], [want, expected])
        # Metal cannot wrap a buffer that is not aligned.
        if length == 1 and offset == 64:
            assert moved["copied_bytes"] < state.nbytes / 4


def test_a_state_that_is_not_shared_is_left_alone(device):
    inputs, node = case(1, sizes=(64, 64))
    before = inputs[3].copy()
    check_op(device, OP, inputs, constant=(), **node)
    np.testing.assert_array_equal(inputs[3], before)


@pytest.mark.parametrize(
    ("index", "bad", "message"),
    [
        (1, rand(2, 3, 12), "keys"),
        (2, rand(2, 4, 8), "tokens"),
        (3, rand(2, 2, 4, 8), "past state"),
        (4, rand(2, 3, 4), "decay"),
        (5, rand(2, 3, 3), "beta"),
    ],
)
def test_bad_input_is_an_error(device, index, bad, message):
    good, node = case(3)
    check_rejects(device, OP, good, [*good[:index], bad, *good[index + 1 :]], message, **node)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("outputs", [1, 2])
def test_gate(device, dtype, outputs):
    steps = (rand(2, 3, 4) * 30).astype(dtype)
    inputs = [steps, rand(4), -np.exp(rand(4, seed=1)), rand(2, 3, 4, dtype=dtype)][: 2 + outputs]
    check_op(device, "LinearAttentionGate", inputs, domain=MS, outputs=outputs)


@each_float
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_norm(device, dtype, activation):
    inputs = [rand(2, 3, 24) * 300, rand(8), rand(2, 3, 24, seed=1)]
    check_as(device, dtype, "GatedRMSNorm", inputs, weights=[1], domain=MS, activation=activation)


@each_float
def test_gated_add(device, dtype):
    x, y = rand(2, 3, 8), rand(2, 3, 8, seed=1)
    check_as(device, dtype, "GatedAdd", [x, y, rand(2, 3, 1)], domain=MS)

    def projected(x, y, gate, weights):
        return [x + y / (1 + np.exp(-gate @ weights))]

    check_as(device, dtype, "GatedAdd", [x, y, rand(2, 3, 5), rand(5, 1)], reference=projected, domain=MS)


def test_gates_of_another_shape_are_errors(device):
    x = rand(2, 8)
    check_rejects(device, "GatedAdd", [x, x, rand(2, 1)], [x, x, rand(1, 1)], "each row", domain=MS)
    check_rejects(device, "GatedRMSNorm", [x, rand(4), x], [x, rand(3), x], "groups of 3", domain=MS)
    check_rejects(device, "LinearAttentionGate", [x, x[0], x[0]], [x, rand(1), x[0]], "8 heads", domain=MS)
