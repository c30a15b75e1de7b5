"""What is timed: each model, and how to run it at a size."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import generated
from support import decoding, harness, zoo

Run = Callable[[], Any]
# From a session, a multiple of the usual size, and how much shorter than that the input is.
Driver = Callable[[Any, int, int], Run]

CAPACITY = 2048


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable[[], Path]
    driver: Driver
    has_other_shapes: bool = True
    # Rounding to 8 bits amplifies float noise, so such a model's answer is judged by its direction.
    is_int8: bool = False
    # Only ONNX Runtime's sessions can.
    binds_caches: bool = False


def fed(feed: Callable[[int, int], dict[str, Any]]) -> Driver:
    def driver(session: Any, scale: int, less: int) -> Run:
        inputs = feed(scale, less)
        return lambda: session.run(None, inputs)[0]

    return driver


def sentences(length: int) -> Driver:
    return fed(lambda scale, less: harness.tokens(scale, length - less))


def phonemes(scale: int, less: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(14, 60, (1, 60 * scale - less))
    return {"input": ids, "input_lengths": harness.i64([ids.size]), "scales": harness.f32([0, 1, 0])}


def letters(scale: int, less: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(1, 30, (1, 45 * scale - less))
    return {"char_inputs": ids, "diac_inputs": ids * 0, "input_lengths": harness.i64([ids.size])}


def sound_frame(scale: int, _: int) -> dict[str, Any]:
    state = harness.rand(2, scale, 128) / 8
    return {"input": harness.rand(scale, 576) / 8, "state": state, "sr": harness.i64(16000)}


def prefill(session: Any, scale: int, less: int) -> Run:
    sequence = decoding.Decoding(session, CAPACITY)

    def run() -> Any:
        sequence.rewind(0)
        return sequence.step([range(1000, 1000 + 128 * scale - less)])[:, -1].copy()

    return run


def decode(session: Any, scale: int, less: int) -> Run:
    """A step's time does not depend on what the cache holds, so no prompt is run."""
    sequence = decoding.Decoding(session, CAPACITY)
    length = 128 * scale - less
    for cache in sequence.caches.values():
        cache[:, :, :length] = harness.rand(*cache[:, :, :length].shape) / 4
    sequence.mask = np.ones((1, length), np.int64)

    def run() -> Any:
        sequence.rewind(length)
        return sequence.step([[2000]])

    return run


def smollm2() -> Path:
    return Path(zoo.smollm2_genai("int4"), "model.onnx")


images = fed(lambda scale, less: {"image": harness.rand(scale, 3, 224, 224 - less)})
fixed_images = fed(lambda scale, _: {"image": harness.rand(scale, 3, 224, 224)})
pages = fed(lambda scale, less: {"x": harness.rand(scale, 3, 480, 640 - 32 * less)})
spectra = fed(lambda scale, _: {"input_features": harness.rand(scale, 80, 3000)})
frames = fed(lambda scale, less: {"frames": harness.rand(1, 256, 200 * scale - less)})

REAL = {
    "minilm": Workload("MiniLM, 128 tokens", zoo.minilm, sentences(128)),
    "minilm-16": Workload("MiniLM, 16 tokens", zoo.minilm, sentences(16)),
    "whisper": Workload("Whisper tiny encoder", lambda: zoo.whisper() / "encoder_model.onnx", spectra, False),
    "resnet": Workload("ResNet-18", zoo.resnet18, images),
    "piper": Workload("Piper, 60 phonemes", zoo.piper, fed(phonemes)),
    "prefill": Workload("SmolLM2 int4, 128-token prefill", smollm2, prefill, is_int8=True, binds_caches=True),
    "decode": Workload("SmolLM2 int4, decode", smollm2, decode, is_int8=True, binds_caches=True),
    "mobilenet": Workload("MobileNetV2", zoo.mobilenet_v2, fixed_images, False),
    "detector": Workload("PP-OCR detector, 480 by 640", zoo.text_detector, pages),
    "minilm-int8": Workload("MiniLM int8, 128 tokens", zoo.minilm_int8, sentences(128), is_int8=True),
    "resnet-qdq": Workload("ResNet-18 QDQ", lambda: zoo.resnet18_int8("QDQ"), images, is_int8=True),
    "diacritizer": Workload("Piper's diacritizer, 45 letters", zoo.diacritizer, fed(letters)),
    "vad": Workload("Silero VAD, one frame", zoo.silero_vad, fed(sound_frame), False),
}

GENERATED = {
    "minilm": Workload("Encoder, 128 tokens", lambda: generated.encoder(6, 384, 12), sentences(128)),
    "whisper": Workload("Encoder, 1500 tokens", lambda: generated.encoder(4, 384, 6), sentences(1500)),
    "resnet": Workload("ResNet-18", generated.resnet18, images),
    "piper": Workload("Vocoder, 200 frames", generated.vocoder, frames),
    "prefill": Workload("4-bit decoder, 128-token prefill", generated.decoder, prefill, binds_caches=True),
    "decode": Workload("4-bit decoder, decode", generated.decoder, decode, binds_caches=True),
}
