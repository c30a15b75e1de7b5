"""Real models run as one partition, with nothing on the CPU provider and with its answer.

The speech recognizers' tests need espeak-ng, which apt and Homebrew have.
"""

import subprocess
import wave

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer

from support import zoo
from support.harness import (
    assert_close,
    check,
    counting,
    cpu_session,
    eager_and_replayed,
    f32,
    i64,
    mlx_session,
    rand,
    tokens,
)

pytestmark = pytest.mark.models

SENTENCE = "The quick brown fox jumps over the lazy dog."


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def both(model, device):
    return mlx_session(model, device), cpu_session(model)


def check_without_waiting(model, device, *feeds, tolerance):
    with counting() as moved:
        check(model, device, *feeds, tolerance=tolerance)
    assert moved["read_backs"] == 0


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """The sentence, spoken by espeak-ng, at 16 kHz."""
    path = tmp_path_factory.mktemp("speech") / "sentence.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", path, SENTENCE], check=True)
    with wave.open(str(path)) as file:
        rate = file.getframerate()
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return f32(np.fft.irfft(np.fft.rfft(samples / 2**15), len(samples) * 16000 // rate))


@pytest.mark.parametrize(
    ("model", "tolerance"), [(zoo.minilm_fused, 1e-4), (zoo.minilm_4bit, 1e-4), (zoo.minilm_float16, 3e-2)]
)
def test_minilm(device, model, tolerance):
    check_without_waiting(model(), device, tokens(1, 9), tokens(3, 40), tolerance=tolerance)


@pytest.mark.parametrize("model", [zoo.minilm_int8, zoo.minilm_fused_int8])
def test_minilm_int8(device, model):
    """Rounding activations to 8 bits amplifies float noise, so embeddings are compared by direction."""
    # Without this, the CPU provider's sums saturate on processors that lack VNNI.
    reference = cpu_session(model(), {"session.x64quantprecision": "1"})
    session = mlx_session(model(), device)
    for feed in (tokens(1, 9), tokens(3, 40)):
        with counting() as moved:
            got, want = (
                one.run(None, feed)[0] * feed["attention_mask"][..., None] for one in (session, reference)
            )
        assert cosines(got.sum(1), want.sum(1)).min() > 0.99
        assert moved["read_backs"] == 0


@pytest.mark.parametrize(
    ("model", "precision"),
    [(zoo.minilm, "float16"), (zoo.minilm_fused, "float16"), (zoo.minilm_float16, "float32")],
)
def test_minilm_in_another_precision(device, model, precision):
    session = mlx_session(model(), device, precision=precision)
    reference = cpu_session(zoo.minilm())
    for feed in (tokens(1, 9), tokens(3, 40)):
        for (got,) in eager_and_replayed(session, feed):
            assert cosines(got, reference.run(None, feed)[0]).min() > 0.999


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_resnet_int8(device, form):
    session = mlx_session(zoo.resnet18_int8(form), device)
    reference = cpu_session(zoo.resnet18_int8(form), {"session.x64quantprecision": "1"})
    for feed in ({"image": rand(1, 3, 224, 224)}, {"image": rand(2, 3, 97, 130)}):
        with counting() as moved:
            got, want = (one.run(None, feed)[0] for one in (session, reference))
        # All the logits are far below zero, which would make any two of them look alike.
        assert cosines(got - want.mean(), want - want.mean()).min() > 0.99
        assert moved["read_backs"] == 0


def test_mobilenet(device):
    check_without_waiting(zoo.mobilenet_v2(), device, {"image": rand(1, 3, 224, 224)}, tolerance=1e-3)


def test_text_detector(device):
    check_without_waiting(zoo.text_detector(), device, {"x": rand(1, 3, 96, 128)}, tolerance=1e-3)


def test_diacritizer(device):
    letters = np.random.default_rng(0).integers(1, 30, (1, 45))
    feed = {"char_inputs": letters, "diac_inputs": letters * 0, "input_lengths": i64([45])}
    check(zoo.diacritizer(), device, feed, tolerance=1e-3)


def test_silero_vad(device):
    feed = {"input": rand(1, 576) / 8, "state": rand(2, 1, 128) / 8, "sr": i64(16000)}
    check(zoo.silero_vad(), device, feed, tolerance=1e-3)


def test_resnet(device):
    feeds = {"image": rand(1, 3, 224, 224)}, {"image": rand(2, 3, 97, 130)}
    check_without_waiting(zoo.resnet18(), device, *feeds, tolerance=1e-4)


def test_detr(device):
    feeds = {"pixel_values": rand(1, 3, 224, 288)}, {"pixel_values": rand(2, 3, 97, 130)}
    check_without_waiting(zoo.detr(), device, *feeds, tolerance=1e-3)


def test_wav2vec2(device, speech):
    speech = (speech - speech.mean()) / speech.std()
    feeds = {"input_values": speech[None]}, {"input_values": speech[:16002].reshape(2, -1)}
    check_without_waiting(zoo.wav2vec2(), device, *feeds, tolerance=5e-3)


def phonemes(count):
    return np.random.default_rng(count).integers(14, 60, (1, count))


def test_piper(device):
    noiseless = {"scales": f32([0, 1, 0])}
    feeds = ({"input": phonemes(count), "input_lengths": i64([count]), **noiseless} for count in (7, 30))
    with counting() as moved:
        check(zoo.piper(), device, *feeds, tolerance=1e-3)
    # In each of three runs of a feed, four masks in each of three splines, and the number of frames.
    assert moved["read_backs"] <= 2 * 3 * 13


def log_spectrum(samples):
    frames = np.lib.stride_tricks.sliding_window_view(samples, 1024)[::256] * np.hanning(1024)
    power = np.abs(np.fft.rfft(frames))[:, :512] ** 2
    return 10 * np.log10(power.reshape(-1, 32, 16).mean(-1) + 1e-6)


def kokoro_feed(count):
    return {
        "input_ids": np.pad(phonemes(count), [(0, 0), (1, 1)]),
        "style": rand(1, 256) / 10,
        "speed": f32([1]),
    }


def test_kokoro(device):
    """It takes the phase of rounding noise. The CPU provider's own spectra, whose bands spread over
    20 dB, move by 1 to 2 dB when its optimizations are turned off."""
    sessions = both(zoo.kokoro(), device)
    for count in (4, 11):
        with counting() as moved:
            got, want = (one.run(None, kokoro_feed(count))[0][0] for one in sessions)
        assert got.shape == want.shape
        assert np.abs(log_spectrum(got) - log_spectrum(want)).mean() < 4
        # The number of frames.
        assert moved["read_backs"] <= 1


def test_kokoro_matches_closely_given_the_same_phases(device):
    model = onnx.load(zoo.kokoro())
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    spectrum = onnx.helper.make_tensor_value_info(stft.output[0], onnx.TensorProto.FLOAT, None)
    model.graph.output.append(spectrum)
    want = cpu_session(model).run(None, kokoro_feed(4))
    stft.output[0] = model.graph.output[-1].name = "own spectrum"
    model.graph.input.append(spectrum)
    got = mlx_session(model, device).run(None, {**kokoro_feed(4), spectrum.name: want[1]})
    for a, b, share in zip(got, want, (1e-3, 1e-2), strict=True):
        assert np.abs(a - b).max() < share * np.abs(b).max()


def generate(decoder, prompt, end, limit, fixed, tolerance):
    """Greedy tokens from MLX. At each step the CPU provider, on a cache of its own, must agree."""
    inputs = {value.name: value for value in decoder[0].get_inputs()}
    empty = {
        name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for name, value in inputs.items()
        if name.startswith("past")
    }
    names = [value.name.replace("present", "past_key_values") for value in decoder[0].get_outputs()]
    caches = [dict(empty), dict(empty)]
    sequence = []
    new = prompt
    while len(sequence) < limit and new != [end]:
        first = not sequence
        sequence = sequence + new
        positions = np.arange(len(sequence))[None]
        offered = {
            "input_ids": i64([new]),
            "attention_mask": np.ones_like(positions),
            "position_ids": positions[:, -len(new) :],
            "use_cache_branch": np.array([not first]),
        }
        feed = {**fixed, **{name: value for name, value in offered.items() if name in inputs}}
        got, want = (session.run(None, feed | cache) for session, cache in zip(decoder, caches, strict=True))
        assert_close(got, want, tolerance)
        for cache, results in zip(caches, (got, want), strict=True):
            # Only the first step computes the keys and values of the encoder's states.
            fresh = zip(names[1:], results[1:], strict=True)
            cache.update({name: value for name, value in fresh if first or ".encoder." not in name})
        new = [int(got[0][0, -1].argmax())]
        assert new == [want[0][0, -1].argmax()]
    return sequence[len(prompt) :]


def test_smollm2(device):
    tokenizer = Tokenizer.from_file(str(zoo.smollm2_optimum().with_name("tokenizer.json")))
    prompt = tokenizer.encode("The capital of France is").ids
    decoder = both(zoo.smollm2_optimum(), device)
    with counting() as moved:
        reply = generate(decoder, prompt, None, len(prompt) + 4, {}, 1e-3)
    assert "Paris" in tokenizer.decode(reply)
    assert moved["read_backs"] == 0


def test_t5(device):
    tokenizer = Tokenizer.from_file(str(zoo.t5() / "tokenizer.json"))
    encoder, decoder = (
        both(zoo.t5() / f"{name}.onnx", device) for name in ("encoder_model", "decoder_model_merged")
    )
    for english, german in [
        ("Thank you.", "Vielen Dank."),
        ("The house is wonderful.", "Das Haus ist wunderbar."),
    ]:
        ids = i64([tokenizer.encode(f"translate English to German: {english}").ids])
        with counting() as moved:
            got, want = (
                one.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)}) for one in encoder
            )
            assert_close(got, want, 1e-4)
            fixed = {"encoder_hidden_states": got[0], "encoder_attention_mask": np.ones_like(ids)}
            assert tokenizer.decode(generate(decoder, [0], 1, 20, fixed, 1e-3)) == german
        assert moved["read_backs"] == 0


def test_whisper(device, speech):
    folder = zoo.whisper()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoder, decoder = (
        both(folder / f"{name}.onnx", device) for name in ("encoder_model", "decoder_model_merged")
    )
    marks = ["startoftranscript", "en", "transcribe", "notimestamps", "endoftext"]
    *prompt, end = (tokenizer.token_to_id(f"<|{mark}|>") for mark in marks)
    features = zoo.whisper_features(np.stack([speech, speech[::-1]]))
    with counting() as moved:
        for batch in (features, features[:1]):
            got, want = (one.run(None, {"input_features": batch}) for one in encoder)
            assert_close(got, want, 1e-2)
        text = tokenizer.decode(generate(decoder, prompt, end, 40, {"encoder_hidden_states": got[0]}, 1e-3))
    assert text.strip() == SENTENCE
    assert moved["read_backs"] == 0
