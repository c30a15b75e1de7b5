"""An operator whose scratch outgrows its inputs and outputs works in pieces, and gives the same answer."""

import sys

import numpy as np
import pytest

import ort_mlx
from support.harness import (
    assert_close,
    check_op,
    cpu_session,
    f32,
    i64,
    in_new_process,
    mlx_session,
    node_model,
    rand,
)

MIB = 1 << 20
LIMIT = 12 * MIB


def recurrent(op, gates, steps, direction="forward", lengths=None, hidden=16, **node):
    directions = 2 if direction == "bidirectional" else 1
    weights = [rand(directions, gates * hidden, size) / 4 for size in (2, hidden)]
    inputs = [
        rand(steps, 96, 2),
        *weights,
        None,
        None if lengths is None else np.resize(np.int32(lengths), 96),
    ]
    return op, inputs, {"hidden_size": hidden, "direction": direction, "outputs": 2, **node}


def attention(queries, **node):
    operands = [rand(1, 4, queries, 8), rand(1, 2, 900, 8), rand(1, 2, 900, 8, seed=1)]
    return "Attention", operands, {"opset": 23, **node}


def masked_attention():
    op, operands, node = attention(700)
    return op, [*operands, rand(700, 900)], node


def quantized_conv(op, group, constant):
    """The padding is wide enough to hold whole pieces."""
    x = rand(1, 16, 121, 93, dtype=np.uint8)
    kernels = rand(4, 16 // group, 7, 7, dtype=np.int8) // 4
    node = {"group": group, "pads": [3, 2, 20, 1], "constant": constant}
    if op == "ConvInteger":
        return op, [x, kernels, np.uint8(121)], node
    # Scales that are powers of two round alike everywhere.
    return op, [x, f32(1), np.uint8(121), kernels, f32(1), np.int8(0), f32(1024), np.uint8(128)], node


CASES = {
    "lstm": lambda: recurrent("LSTM", 4, 300),
    "ragged bidirectional lstm": lambda: recurrent("LSTM", 4, 130, "bidirectional", [130, 0, 1, 77, 40]),
    "bidirectional gru": lambda: recurrent("GRU", 3, 150, "bidirectional"),
    "backward gru": lambda: recurrent("GRU", 3, 300, "reverse", clip=2.0),
    "svm": lambda: (
        "SVMRegressor",
        [rand(300, 64)],
        {
            "domain": "ai.onnx.ml",
            "kernel_type": "RBF",
            "kernel_params": [0.01, 0.0, 0.0],
            "n_supports": 400,
            "support_vectors": rand(400 * 64).tolist(),
            "coefficients": rand(400).tolist(),
            "rho": [0.5],
        },
    ),
    "dilated pool": lambda: (
        "AveragePool",
        [rand(1, 4, 30000)],
        {"kernel_shape": [50], "dilations": [2], "pads": [30, 9], "opset": 19},
    ),
    "pool with indices": lambda: (
        "MaxPool",
        [rand(2, 2, 90, 100)],
        {"kernel_shape": [9, 9], "pads": [4, 1, 0, 4], "outputs": 2},
    ),
    "3-D convolution": lambda: (
        "Conv",
        [rand(1, 4, 20, 40, 40), rand(2, 4, 3, 3, 3)],
        {"pads": [2, 1, 0, 1, 1, 1]},
    ),
    "depthwise 3-D convolution": lambda: (
        "Conv",
        [rand(2, 3, 9, 60, 60), rand(3, 1, 3, 5, 5)],
        {"group": 3, "strides": [2, 1, 1]},
    ),
    "antialiased resize": lambda: (
        "Resize",
        [rand(1, 3, 900, 700), None, None, i64([1, 3, 40, 30])],
        {"mode": "cubic", "antialias": 1},
    ),
    "regions": lambda: (
        "RoiAlign",
        [rand(1, 64, 20, 20), f32([[1, 2, 15, 17]] * 40) + rand(40, 4), i64([0] * 40)],
        {"output_height": 7, "output_width": 7, "sampling_ratio": 4},
    ),
    "coded weights": lambda: (
        "MatMulBnb4",
        [rand(9, 1024), rand(6001 * 512, dtype=np.int8).view(np.uint8), rand(6001 * 16) / 32],
        {"domain": "com.microsoft", "N": 6001, "K": 1024, "block_size": 64, "quant_type": 1},
    ),
    "quantized convolution": lambda: quantized_conv("QLinearConv", 1, range(1, 8)),
    "integer convolution": lambda: quantized_conv("ConvInteger", 2, []),
    "integer product": lambda: ("MatMul", [rand(200, 200, dtype=np.int32)] * 2, {}),
    "deformed convolution": lambda: (
        "DeformConv",
        [rand(25, 16, 32, 32), rand(2, 16, 3, 3), rand(25, 18, 30, 30), rand(2), rand(25, 9, 30, 30)],
        {},
    ),
    "norms of windows": lambda: (
        "LpPool",
        [rand(35, 4, 160, 160)],
        {"kernel_shape": [4, 4], "strides": [4, 4]},
    ),
    "blocks to an image": lambda: (
        "Col2Im",
        [rand(9, 4 * 25, 3600), i64([64, 64]), i64([5, 5])],
        {},
    ),
    "quantized mean": lambda: (
        "QLinearGlobalAveragePool",
        [rand(41, 30, 57, 57, dtype=np.uint8), f32(0.1), np.uint8(3), f32(0.07), np.uint8(9)],
        {"domain": "com.microsoft"},
    ),
    "n-grams": lambda: (
        "TfIdfVectorizer",
        [rand(3001, 200, dtype=np.int64) % 5],
        {
            "mode": "TF",
            "min_gram_length": 1,
            "max_gram_length": 2,
            "max_skip_count": 1,
            "ngram_counts": [0, 2],
            "ngram_indexes": [0, 1, 2, 3],
            "pool_int64s": [1, 3, 0, 1, 4, 4],
        },
    ),
    "causal attention": lambda: attention(900, is_causal=1),
    "masked attention": masked_attention,
}


def peak_in_pieces(name, device):
    """Checks a case in a process that has a memory limit, and returns MLX's peak."""

    op, inputs, node = CASES[name]()
    model, feed = node_model(op, inputs, **node)
    session = mlx_session(model, device, memory_limit_bytes=LIMIT)
    ort_mlx.reset_peak_memory()
    assert_close(session.run(None, feed), cpu_session(model).run(None, feed), 2e-4)
    return ort_mlx.memory_stats()["peak_bytes"]


def test_each_operator_keeps_to_the_limit(device):
    result = in_new_process(f"""
        import runpy
        tests = runpy.run_path({__file__!r})
        for name in tests["CASES"]:
            print(name, end=": ", flush=True)
            print(tests["peak_in_pieces"](name, {device!r}))
    """)
    peaks = dict(line.split(": ") for line in result.stdout.splitlines())
    assert peaks.keys() == CASES.keys()
    assert {name: peak for name, peak in peaks.items() if int(peak) > LIMIT} == {}


def test_n_grams_leave_room_for_what_metal_holds():
    """Metal frees their many intermediates late, and then takes up to four times the CPU's memory."""
    result = in_new_process(f"""
        import runpy
        print(runpy.run_path({__file__!r})["peak_in_pieces"]("n-grams", "cpu_as_gpu"))
    """)
    assert int(result.stdout) <= LIMIT / 4


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_a_pool_whose_windows_have_over_two_billion_elements(op):
    x = np.broadcast_to(rand(1, 1, 1, 1), (1, 1, 700, 700)).copy()
    want = [x[:, :, :600, :600]]
    check_op("cpu", op, [x], kernel_shape=[101, 101], want=want, tolerance=1e-4)


CAPPED = """
    import resource
    from support import decoding

    def virtual_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()

    layers = " ".join(f"c{n} = Conv<pads = [1, 1, 1, 1]>(x{n}, w) x{n + 1} = Tanh(c{n})" for n in range(3))
    network = parse(f"g (float[] x0) => (x3) {{ {layers} }}", w=rand(8, 8, 3, 3) / 8)
    lstm, lstm_feed = node_model("LSTM", [rand(1500, 1, 4), rand(1, 32, 4), rand(1, 32, 8)], hidden_size=8)
    sessions = [mlx_session(model, DEVICE) for model in (network, lstm, decoding.small_decoder())]
    image = rand(4, 8, 256, 256)
    runs = [
        lambda: sessions[0].run(None, {"x0": image}),
        lambda: sessions[1].run(None, lstm_feed),
        lambda: [decoding.Decoding(sessions[2]).step([list(range(90))])],
    ]
    answers = [[], [], []]
    refusals = 0
    for room in (2, 16, 44, 60, 90, 130, 200, 4000):
        for run, given in zip(runs, answers):
            resource.setrlimit(resource.RLIMIT_AS, (virtual_bytes() + (room << 20), resource.RLIM_INFINITY))
            try:
                given.append(run())
            except Exception as error:
                assert "memory" in repr(error).lower() or "alloc" in repr(error), error
                refusals += 1
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert refusals >= 3
    for run, given in zip(runs, answers):
        assert given
        want = run()
        for got in given:
            assert_close(got, want, 1e-4)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("device", ["cpu", "cpu_as_gpu"])
def test_a_cap_on_the_address_space_gives_right_answers_or_clean_errors(device):
    in_new_process(CAPPED.replace("DEVICE", repr(device)))
