"""Operators that move, pick or make elements."""

import numpy as np

from .case import (
    Operand,
    Tensor,
    contrib,
    flags,
    image,
    integers,
    ints,
    node,
    normal,
    scalar,
    tokens,
    weights,
)


def shuffled_rows(rows: int, width: int) -> Tensor:
    return np.argsort(normal(rows, width))


def scattered_elements(scale: int) -> list[Operand]:
    return [normal(512 * scale, 768), shuffled_rows(512 * scale, 256), normal(512 * scale, 256)]


def scattered_points(scale: int) -> list[Operand]:
    places = np.random.default_rng(0).permutation(512 * scale * 768)[: 50_000 * scale]
    return [normal(512 * scale, 768), np.stack(np.divmod(places, 768), -1), normal(50_000 * scale)]


SHAPES = [
    *(node(op, lambda n: [tokens(n)]) for op in ("Shape", "Size", "Identity", "Flatten")),
    node("Identity", lambda n: [normal(n)], "one tiny node"),
    node("Reshape", lambda n: [tokens(n), ints(0, 0, 12, 64)]),
    node("Squeeze", lambda n: [normal(1, 512 * n, 768), ints(0)]),
    node("Unsqueeze", lambda n: [tokens(n), ints(0)]),
]

COPIES = [
    node("Transpose", lambda n: [image(n)], "to channels last", perm=[0, 2, 3, 1]),
    node("Transpose", lambda n: [normal(n, 512, 12, 64)], "heads", perm=[0, 2, 1, 3]),
    node("Transpose", lambda n: [normal(n, 384, 384, 3)], "of a picture", perm=[0, 3, 1, 2]),
    node("Expand", lambda n: [normal(n, 1, 768), ints(1, 512, 1)]),
    node("Slice", lambda n: [tokens(n), ints(0), ints(384), ints(2)]),
    node("Slice", lambda n: [image(n), ints(0, 0), ints(80, 80), ints(2, 3), ints(2, 2)], "steps of two"),
    node("DynamicSlice", lambda n: [tokens(n), ints(0), ints(384), ints(2)], opset=9),
    node("Crop", lambda n: [image(n)], opset=9, border=[4, 4, 4, 4]),
    node("Split", lambda n: [tokens(n)], outputs=3, axis=2, num_outputs=3),
    node("Concat", lambda n: [image(n), image(n)], axis=1),
    node("Concat", lambda n: [normal(n, 100_000, 2), normal(n, 100_000, 2)], "short rows", axis=2),
    node("Pad", lambda n: [image(n), ints(0, 0, 1, 1, 0, 0, 1, 1)]),
    node("Pad", lambda n: [image(n), ints(0, 0, 3, 3, 0, 0, 3, 3)], "reflect", mode="reflect"),
    node("CenterCropPad", lambda n: [image(n), ints(64, 96)], axes=[2, 3]),
    node("Tile", lambda n: [normal(n, 256, 384), ints(1, 2, 2)]),
    node("Trilu", lambda n: [normal(n, 640, 640)]),
    contrib("Trilu", lambda n: [normal(n, 640, 640)]),
    *(node(op, lambda n: [image(n)], blocksize=2) for op in ("DepthToSpace", "SpaceToDepth")),
    node("ReverseSequence", lambda n: [normal(128, 8 * n, 384), integers(128, 8 * n) + 1]),
]

BY_INDEX = [
    node("Gather", lambda n: [weights(8000, 768), integers(8000, n, 512)]),
    node("Gather", lambda n: [tokens(n), integers(768, 384)], "last axis", axis=2),
    node("GatherElements", lambda n: [tokens(n), integers(768, n, 512, 256)], axis=2),
    node("GatherND", lambda n: [normal(512, 768), integers(512, 50_000 * n, 2)]),
    node("GatherND", lambda n: [normal(64, 64, 256), integers(64, 1000 * n, 2)], "rows"),
    node("Scatter", scattered_elements, opset=10, axis=1),
    node("ScatterElements", scattered_elements, axis=1),
    node("ScatterElements", scattered_elements, "adding", axis=1, reduction="add"),
    node("ScatterND", scattered_points),
    node(
        "ScatterND",
        lambda n: [normal(1024 * n, 384), shuffled_rows(1, 512 * n).T.copy(), normal(512 * n, 384)],
        "rows",
    ),
    node(
        "TensorScatter", lambda n: [normal(n, 8, 1024, 64), normal(n, 8, 16, 64), integers(999, n)], opset=24
    ),
    node("OneHot", lambda n: [integers(1000, 512 * n), scalar(1000, np.int64), weights(2)]),
    node("NonZero", lambda n: [flags(512 * n, 768)]),
    node("Compress", lambda n: [normal(4096 * n, 96), flags(4096 * n)], axis=0),
    node("Unique", lambda n: [integers(5000, 20_000 * n)], outputs=4),
]

GENERATED = [
    node("ConstantOfShape", lambda n: [np.array([n, 512, 768])]),
    node("Range", lambda n: [scalar(0, np.int64), np.array(100_000 * n), scalar(1, np.int64)]),
    node("EyeLike", lambda n: [normal(512 * n, 768)]),
    node("Dropout", lambda n: [tokens(n)]),
    *(
        node(op, lambda _: [], sized=lambda n: {"shape": [n, 512, 768]}, is_random=True, tolerance=0.05)
        for op in ("RandomUniform", "RandomNormal")
    ),
    *(
        node(op, lambda n: [tokens(n)], is_random=True, tolerance=0.05)
        for op in ("RandomUniformLike", "RandomNormalLike")
    ),
    node("Bernoulli", lambda n: [np.full((n, 512, 768), 0.5, np.float32)], is_random=True, tolerance=0.05),
    node("Multinomial", lambda n: [normal(64 * n, 5000)], sample_size=64, is_random=True, tolerance=0.1),
]

CASES = [*SHAPES, *COPIES, *BY_INDEX, *GENERATED]
