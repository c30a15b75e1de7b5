"""Fourier transforms, windows and mel filters."""

import numpy as np
import pytest
from onnx import TensorProto

from support.harness import check_op, check_rejects, f32, i64, node_model, open_session, placement, rand

WINDOWS = ["HannWindow", "HammingWindow", "BlackmanWindow"]


def as_pairs(spectrum, dtype=np.float32):
    return np.stack([spectrum.real, spectrum.imag], -1).astype(dtype)


@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (2, 0, 0), (1, 0, 1), (1, 1, 0), (2, 1, 0), (2, 1, 1)]
)
@pytest.mark.parametrize("length", [None, 1, 4, 7, 16])
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_dft(device, parts, inverse, onesided, length, axis):
    x = rand(3, 6, 5, parts)
    signal = x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0]
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    want = as_pairs(transform(signal, length, axis % 4))[..., : 2 - inverse * onesided]
    inputs = [x, length and i64(length), i64(axis)]
    check_op(device, "DFT", inputs, want=[want], constant=[2], inverse=inverse, onesided=onesided)


@pytest.mark.parametrize("node", [{"opset": 17}, {"opset": 17, "axis": 2}, {"opset": 20}])
@pytest.mark.parametrize("onesided", [0, 1])
def test_dft_axes_by_opset(device, node, onesided):
    check_op(device, "DFT", [rand(2, 8, 6, 1), i64(8)], onesided=onesided, **node)


def test_dft_types_and_empty_batches(device):
    x = 100 * rand(2, 64, 1, dtype=np.float16)
    check_op(device, "DFT", [x], want=[as_pairs(np.fft.fft(f32(x[..., 0])), np.float16)])
    check_op(device, "DFT", [rand(0, 4, 1)], want=[rand(0, 3, 2)], onesided=1)
    model, _ = node_model("DFT", [rand(1, 4, 1, dtype=np.float64)])
    assert placement(open_session(model, device=device)) == (0, ["DFT"])


@pytest.mark.parametrize(
    ("shape", "length", "axis", "message"),
    [
        ((1, 4, 3), 4, 1, "neither real nor complex"),
        ((1, 4, 1), 0, 1, "positive"),
        ((1, 4, 1), 2**40, 1, "limit"),
        ((1, 4, 1), [4, 4], 1, "single value"),
        ((1, 4, 1), 4, -1, "last axis"),
        ((1, 4, 1), 4, 3, "out of range"),
    ],
)
def test_dft_bad_inputs(device, shape, length, axis, message):
    check_rejects(
        device, "DFT", [rand(1, 4, 1), i64(4), i64(1)], [rand(*shape), i64(length), i64(axis)], message
    )


@pytest.mark.parametrize(
    ("shape", "onesided"), [((2, 50, 1), 1), ((1, 50), 1), ((2, 50, 1), 0), ((2, 50, 2), 0)]
)
@pytest.mark.parametrize(("window", "length"), [(rand(16), None), (None, i64(10)), (rand(7), i64(7))])
@pytest.mark.parametrize("step", [3, 2**40])
def test_stft(device, shape, onesided, window, length, step):
    x = rand(*shape)
    signal = x[..., 0] + 1j * x[..., 1] if shape[2:] == (2,) else x.reshape(shape[:2])
    taper = np.ones(length) if window is None else window
    frames = np.lib.stride_tricks.sliding_window_view(signal, len(taper), 1)[:, ::step] * taper
    want = as_pairs(np.fft.rfft(frames) if onesided else np.fft.fft(frames))
    check_op(device, "STFT", [x, i64(step), window, length], want=[want], onesided=onesided)


@pytest.mark.parametrize(
    ("samples", "step", "length", "message"),
    [(3, 2, 4, "does not fit"), (9, 0, 4, "not a valid window"), (9, 2, 5, "frame_length")],
)
def test_stft_bad_inputs(device, samples, step, length, message):
    good = [rand(1, 9, 1), i64(2), rand(4), i64(4)]
    check_rejects(device, "STFT", good, [rand(1, samples, 1), i64(step), rand(4), i64(length)], message)


@pytest.mark.parametrize("op", WINDOWS)
@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("size", [0, 1, 2, 401])
def test_windows(device, op, periodic, size):
    check_op(device, op, [np.int32(size)], periodic=periodic)


def test_window_types_and_bad_sizes(device):
    want = np.hanning(9)
    check_op(device, "HannWindow", [i64(9)], want=[want], periodic=0, output_datatype=TensorProto.DOUBLE)
    check_op(
        device,
        "HannWindow",
        [i64(9)],
        want=[np.float16(want)],
        periodic=0,
        output_datatype=TensorProto.FLOAT16,
    )
    check_rejects(device, "HannWindow", [i64(4)], [i64(-1)], "negative")
    check_rejects(device, "HannWindow", [i64(4)], [i64(2**40)], "limit")


def mel(bands, length, rate, low, high):
    return [i64(bands), i64(length), i64(rate), f32(low), f32(high)]


@pytest.mark.parametrize(
    "inputs", [mel(8, 16, 8192, 0, 4096), mel(80, 400, 16000, 0, 8000), mel(128, 2048, 44100, 20, 11025.5)]
)
def test_mel_weight_matrix(device, inputs):
    check_op(device, "MelWeightMatrix", inputs)


@pytest.mark.parametrize(
    "bad", [mel(-1, 16, 80, 0, 40), mel(2**40, 16, 80, 0, 40), mel(4, 16, 0, 0, 40), mel(4, 16, 80, 0, 90)]
)
def test_mel_weight_matrix_bad_inputs(device, bad):
    check_rejects(device, "MelWeightMatrix", mel(4, 16, 80, 0, 40), bad, "(out of range|spectrum)")
