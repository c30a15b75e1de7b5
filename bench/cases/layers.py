"""Convolutions, pools, norms, losses and recurrent layers."""

from typing import Any

import numpy as np

from .case import (
    Case,
    Operand,
    Weight,
    contrib,
    image,
    integers,
    ints,
    node,
    normal,
    positive,
    tokens,
    weights,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def conv(variant: str, x: tuple[int, ...], kernel: tuple[int, ...], op: str = "Conv", **rest: Any) -> Case:
    pads = [size // 2 for size in kernel[2:]] * 2
    return node(op, lambda n: [normal(n, *x), weights(*kernel)], variant, **{"pads": pads, **rest})


def pool(op: str, variant: str, x: tuple[int, ...], size: int, stride: int, **rest: Any) -> Case:
    window: dict[str, Any] = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
    return node(op, lambda n: [normal(n, *x)], variant, **window, **rest)


def recurrent(op: str, variant: str, steps: int, batch: int, hidden: int, ways: int = 1, **rest: Any) -> Case:
    width = GATES[op] * hidden

    def operands(scale: int) -> list[Operand]:
        matrices = [weights(ways, width, hidden, spread=0.5 / hidden**0.5) for _ in range(2)]
        return [normal(steps * scale, batch, hidden), *matrices, weights(ways, 2 * width)]

    direction = "bidirectional" if ways == 2 else "forward"
    return node(op, operands, variant, outputs=2, hidden_size=hidden, direction=direction, **rest)


def unpooled(scale: int) -> list[Operand]:
    corners = np.arange(scale * 64 * 80 * 80).reshape(scale, 64, 80, 80)[..., ::2, ::2]
    return [normal(scale, 64, 40, 40), corners + integers(2, *corners.shape)]


def causal_conv(scale: int) -> list[Operand]:
    return [normal(1, 1536, 256 * scale), weights(1536, 1, 4), weights(1536), normal(1, 1536, 3)]


CONVOLUTIONS = [
    conv("3 by 3", (64, 56, 56), (64, 64, 3, 3)),
    conv("1 by 1", (96, 56, 56), (24, 96, 1, 1)),
    conv("first layer", (3, 224, 224), (32, 3, 3, 3), strides=[2, 2]),
    conv("one axis", (128, 1000), (128, 128, 7)),
    conv("three axes", (16, 16, 32, 32), (16, 16, 3, 3, 3)),
    conv("depthwise", (96, 56, 56), (96, 1, 3, 3), group=96),
    conv("depthwise 7 by 7", (96, 56, 56), (96, 1, 7, 7), group=96),
    conv("depthwise on three axes", (54, 4, 28, 28), (54, 1, 3, 3, 3), group=54),
    conv("depthwise with a multiplier", (32, 56, 56), (64, 1, 3, 3), group=32),
    conv("32 groups of 4", (128, 56, 56), (128, 4, 3, 3), group=32),
    conv("", (64, 28, 28), (64, 32, 4, 4), "ConvTranspose", strides=[2, 2], pads=[1] * 4),
    conv("depthwise", (64, 40, 40), (64, 1, 4, 4), "ConvTranspose", strides=[2, 2], pads=[1] * 4, group=64),
    contrib("FusedConv", lambda n: [normal(n, 64, 56, 56), weights(64, 64, 3, 3)], activation="Relu"),
    contrib("NhwcConv", lambda n: [normal(n, 56, 56, 64), weights(64, 3, 3, 64)]),
    node("DeformConv", lambda n: [normal(n, 32, 40, 40), weights(32, 32, 3, 3), normal(n, 18, 38, 38)]),
    node("Col2Im", lambda n: [normal(n, 16 * 9, 54 * 54), ints(56, 56), ints(3, 3)]),
    node("CausalConvWithState", causal_conv, opset=27, outputs=2, activation="silu"),
    contrib("CausalConvWithState", causal_conv, outputs=2, activation="silu"),
]

POOLS = [
    *(pool(op, "", (64, 112, 112), 3, 2) for op in ("MaxPool", "AveragePool", "LpPool")),
    pool("AveragePool", "31 by 31", (2, 192, 192), 31, 1),
    pool("MaxPool", "13 by 13", (128, 32, 32), 13, 1),
    pool("MaxPool", "9 by 9 on one plane", (1, 360, 640), 9, 1),
    pool("MaxPool", "9 by 9 with indices", (2, 128, 128), 9, 1, outputs=2),
    node("MaxPool", lambda n: [image(n)], "with indices", outputs=2, kernel_shape=[2, 2], strides=[2, 2]),
    node("MaxUnpool", unpooled, kernel_shape=[2, 2], strides=[2, 2]),
    *(node(op, lambda n: [image(n)]) for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")),
    node("GlobalAveragePool", lambda n: [normal(4 * n, 2048, 7, 7)], "7 by 7"),
]

NORMS = [
    node(
        "BatchNormalization",
        lambda n: [image(n), weights(64), weights(64), weights(64), Weight(positive(64))],
    ),
    node("InstanceNormalization", lambda n: [image(n), weights(64), weights(64)]),
    node("GroupNormalization", lambda n: [image(n), weights(64), weights(64)], num_groups=8),
    contrib(
        "GroupNorm", lambda n: [normal(n, 32, 32, 320), weights(320), weights(320)], groups=32, activation=1
    ),
    contrib(
        "SkipGroupNorm",
        lambda n: [normal(n, 32, 32, 320), weights(320), weights(320), normal(n, 32, 32, 320)],
        groups=32,
        activation=1,
    ),
    node("MeanVarianceNormalization", lambda n: [image(n)]),
    node("LRN", lambda n: [image(n)], size=5),
    node("LayerNormalization", lambda n: [tokens(n), weights(768), weights(768)]),
    node("LpNormalization", lambda n: [tokens(n)]),
    node("RMSNormalization", lambda n: [tokens(n), weights(768)], opset=23),
    node("SimplifiedLayerNormalization", lambda n: [tokens(n), weights(768)]),
    contrib("SkipLayerNormalization", lambda n: [tokens(n), tokens(n), weights(768), weights(768)]),
    contrib("SkipSimplifiedLayerNormalization", lambda n: [tokens(n), tokens(n), weights(768)]),
    *(
        node(op, lambda n: [normal(512 * n, 1000), integers(1000, 512 * n)], reduction="none")
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    ),
]

RECURRENT = [
    *(recurrent(op, "", 50, 8, 128, ways=2) for op in GATES),
    recurrent("LSTM", "long and narrow", 5000, 1, 32),
    recurrent("LSTM", "clipped", 50, 8, 128, clip=3.0),
    recurrent("GRU", "long", 500, 1, 128, linear_before_reset=1),
]

CASES = [*CONVOLUTIONS, *POOLS, *NORMS, *RECURRENT]
