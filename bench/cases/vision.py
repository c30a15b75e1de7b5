"""Resizing, sampling and detection."""

import numpy as np

from .case import Operand, Tensor, contrib, floats, image, integers, ints, node, normal, positive, scalar

DOUBLE = floats(1, 1, 2, 2)


def boxes(count: int, side: float) -> Tensor:
    corners = np.random.default_rng(0).uniform(0, 0.7 * side, (count, 2)).astype(np.float32)
    return np.hstack([corners, corners + np.minimum(positive(count, 2), 3) * np.float32(side / 10)])


def sampled(scale: int) -> list[Operand]:
    return [normal(scale, 32, 80, 80), normal(scale, 80, 80, 2) / 2]


def detections(scale: int) -> list[Operand]:
    scores = np.random.default_rng(0).permutation(10_000 * scale).astype(np.float32) / (10_000 * scale)
    limits = [scalar(100, np.int64), scalar(0.5), scalar(0.9)]
    return [boxes(1000 * scale, 640)[None], scores.reshape(1, 10, -1), *limits]


CASES = [
    *(
        node("Resize", lambda n: [normal(n, 64, 40, 40), None, DOUBLE], mode, mode=mode)
        for mode in ("nearest", "linear", "cubic")
    ),
    node("Resize", lambda n: [image(n), None, floats(1, 1, 0.7, 0.7)], "nearest, shrinking"),
    node(
        "Resize",
        lambda n: [normal(1, 3, 216 * n, 3840), None, None, ints(1, 3, 22 * n, 224)],
        "antialiased",
        mode="linear",
        antialias=1,
    ),
    node("Upsample", lambda n: [normal(n, 64, 40, 40), DOUBLE], opset=9),
    node("GridSample", sampled),
    contrib("GridSample", sampled),
    node("AffineGrid", lambda n: [normal(n, 2, 3), ints(n, 3, 384, 384)]),
    node(
        "RoiAlign",
        lambda n: [normal(1, 256, 50, 50), boxes(30 * n, 48), integers(1, 30 * n)],
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    ),
    node(
        "MaxRoiPool",
        lambda n: [normal(1, 256, 50, 50), np.pad(boxes(30 * n, 48), [(0, 0), (1, 0)])],
        pooled_shape=[7, 7],
    ),
    node("NonMaxSuppression", detections),
]
