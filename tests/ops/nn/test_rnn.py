"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.harness import (
    DEVICES,
    check,
    check_op,
    check_rejects,
    counting,
    in_float32,
    in_new_process,
    node_model,
    rand,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ROLES = {"RNN": 1, "GRU": 2, "LSTM": 3}
DIRECTIONS = ["forward", "reverse", "bidirectional"]
ACTIVATIONS = "Relu Affine LeakyRelu ThresholdedRelu ScaledTanh HardSigmoid Elu Softsign Softplus"
HIDDEN = 3


def layer(op, direction="forward", steps=4, lengths=None, batch=3, dtype=np.float32):
    """Every input, and the attributes that go with them."""
    count = 1 + (direction == "bidirectional")
    width = GATES[op] * HIDDEN
    shapes = [(steps, batch, 2), (count, width, 2), (count, width, HIDDEN), (count, 2 * width)]
    shapes += [(count, batch, HIDDEN)] + [(count, batch, HIDDEN), (count, 3 * HIDDEN)] * (op == "LSTM")
    inputs = [rand(*shape, dtype=dtype, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    inputs.insert(4, None if lengths is None else np.array(lengths, np.int32))
    return inputs, {"direction": direction, "hidden_size": HIDDEN, "outputs": 2 + (op == "LSTM")}


@pytest.fixture(params=GATES)
def op(request):
    return request.param


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("lengths", [None, [4, 1, 3], [2, 0, 1]])
def test_directions_and_lengths(device, op, direction, lengths):
    inputs, node = layer(op, direction, lengths=lengths)
    check_op(device, op, inputs, opset=22, **node)
    check_op(device, op, [*inputs[:3], None, inputs[4]], opset=7, constant=[1, 2], **node)


def test_padding_cannot_reach_the_results(device, op):
    inputs, node = layer(op, "bidirectional", lengths=[4, 1, 3])
    want = in_float32(op, inputs, **node)
    inputs[0][1:, 1] = np.nan
    check_op(device, op, inputs, want=want, **node)


@pytest.mark.parametrize("clip", [{}, {"clip": 0.4}])
@pytest.mark.parametrize(
    ("op", "option"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {"input_forget": 1})],
)
def test_options(device, op, option, clip):
    inputs, node = layer(op, "bidirectional", lengths=[4, 2, 3])
    check_op(device, op, inputs, **node, **option, **clip)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
@pytest.mark.parametrize("parameters", [{}, {"activation_alpha": [0.3, 0.6], "activation_beta": [0.7, 0.2]}])
def test_activations_differ_by_role_and_direction(device, op, name, parameters):
    inputs, node = layer(op, "bidirectional", steps=2)
    names = [name, *["Tanh"] * (2 * ROLES[op] - 2), "Elu"]
    check_op(device, op, inputs, constant=[1, 2], activations=names, **node, **parameters)


def test_batch_first_layout(device, op):
    inputs, node = layer(op, "bidirectional", lengths=[4, 1, 3])
    y, *states = in_float32(op, inputs, **node)
    swapped = [x.swapaxes(0, 1).copy() if at in (0, 5, 6) else x for at, x in enumerate(inputs)]
    want = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    check_op(device, op, swapped, want=want, layout=1, **node)


def test_float16_and_float64(device, op):
    inputs, node = layer(op, steps=30, dtype=np.float16)
    check_op(device, op, inputs, want=in_float32(op, inputs, **node), tolerance=1e-3, **node)
    inputs, node = layer(op, dtype=np.float64)
    model, feed = node_model(op, inputs[:4], **node)
    if device == "cpu":
        check_op(device, op, inputs[:4], want=ReferenceEvaluator(model).run(None, feed), **node)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty_sequences_and_batches(device, op, steps, batch):
    inputs, node = layer(op, "bidirectional", steps, [0] * batch, batch)
    states = [np.zeros((2, batch, HIDDEN), np.float32)] * (node["outputs"] - 1)
    check_op(device, op, inputs, want=[np.zeros((steps, 2, batch, HIDDEN), np.float32), *states], **node)


@pytest.mark.parametrize(
    ("index", "bad", "message"),
    [
        (0, rand(4, 3, 5), "weights do not fit"),
        (0, rand(4, 3), "3 dimensions"),
        (2, rand(1, 2, 2), "weights do not fit"),
        (3, rand(1, 1), "bias"),
        (4, np.array([1, 5, 1], np.int32), "sequence_lens"),
        (4, np.array([1, -1, 1], np.int32), "sequence_lens"),
        (4, np.array([1], np.int32), "sequence_lens"),
        (5, rand(1, 1, HIDDEN), "initial state"),
    ],
)
def test_bad_inputs(device, op, index, bad, message):
    good, node = layer(op, lengths=[4, 1, 3])
    check_rejects(device, op, good, [*good[:index], bad, *good[index + 1 :]], message, **node)


PLAIN_CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]


@pytest.mark.parametrize("gpu", ["metal", "cuda"])
@pytest.mark.parametrize(("cell", "each"), list(zip(PLAIN_CELLS, [3, 6, 3, 4], strict=True)), ids=str)
def test_a_step_adds_no_kernel_on_metal_and_few_on_cuda(monkeypatch, gpu, cell, each):
    monkeypatch.setenv("ORT_MLX_TEST_IMITATE", gpu)
    op, option = cell
    kernels = []
    for steps in (5, 15):
        inputs, node = layer(op, "bidirectional", steps, [5, 1, 3])
        model, feed = node_model(op, inputs[:6], constant=[1, 2, 3], **node, **option)
        session = check(model, "cpu_as_gpu", feed)
        with counting() as moved:
            session.run(None, feed)
        assert moved["read_backs"] == 0
        kernels.append(moved["kernels"])
    assert kernels[1] - kernels[0] <= (0 if gpu == "metal" else 10 * each)


@pytest.mark.parametrize(("op", "option"), PLAIN_CELLS, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_plain_cells_of_any_size(device, op, option, seed):
    """The sizes lie on both sides of a threadgroup's, and of the most that Metal's kernel takes."""
    draw = np.random.default_rng(seed)
    hidden = [1, 7, 255, 257, 1024, 1025][seed]
    direction = DIRECTIONS[seed % 3]
    count = 1 + (direction == "bidirectional")
    steps, batch = draw.integers(1, 4, 2)
    width = GATES[op] * hidden
    inputs = [rand(steps, batch, 2), rand(count, width, 2), rand(count, width, hidden) / hidden**0.5]
    inputs += [rand(count, 2 * width), draw.integers(0, steps + 1, batch, np.int32)]
    inputs += [rand(count, batch, hidden, seed=state) for state in range(1 + (op == "LSTM"))]
    node = {"direction": direction, "hidden_size": hidden, "outputs": 2 + (op == "LSTM")}
    check_op(device, op, inputs, constant=[1, 2, 3], tolerance=1e-4, **node, **option)


@pytest.mark.skipif("gpu" not in DEVICES, reason="only a GPU runs the kernels")
def test_every_kernel_of_ours_passes_its_trial():
    code = f"""
        options = ort.SessionOptions()
        ort_mlx.append_to_session_options(options, {{"device": "gpu"}})
        cases = [node_model("DynamicQuantizeLinear", [rand(9)], outputs=3)]
        for op, option in {PLAIN_CELLS}:
            weights = rand(1, 2 * {GATES}[op], 2)
            cases.append(node_model(op, [rand(3, 1, 2), weights, weights], hidden_size=2, **option))
        for model, feed in cases:
            ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False).run(None, feed)
    """
    assert "is not used" not in in_new_process(code).stderr


def test_a_long_sequence(device):
    inputs, node = layer("LSTM", steps=3000, batch=1)
    check_op(device, "LSTM", inputs[:4], constant=[1, 2, 3], **node)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("lengths", [None, [3]])
def test_dynamic_quantize_lstm(device, direction, dtype, per_channel, lengths):
    inputs, node = layer("LSTM", direction, lengths=lengths, batch=1)
    count = len(inputs[1])
    shape = (count, 4 * HIDDEN) if per_channel else (count,)
    for at in (1, 2):
        inputs[at] = rand(count, inputs[at].shape[2], 4 * HIDDEN, dtype=dtype) * 6
        zero = 0 if dtype == np.int8 else 128 if per_channel else 30
        inputs += [abs(rand(*shape, seed=at)) / 100, np.full(shape, zero, dtype)]
    check_op(device, "DynamicQuantizeLSTM", inputs, domain="com.microsoft", **node)
