"""Quantized operators."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from .case import (
    MICROSOFT,
    Case,
    Operand,
    Weight,
    contrib,
    flags,
    floats,
    integers,
    node,
    normal,
    octets,
    positive,
    scalar,
    tokens,
    weights,
)

FLOAT8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
# A result may round the other way, which is one step of 255.
STEP = 0.01

ZERO = scalar(128, np.uint8)
GRID = [scalar(0.05), ZERO]
WEIGHT_GRID = [scalar(0.001), scalar(0, np.int8)]


def signed(*shape: int) -> Weight:
    """Seven bits, since the CPU provider's products of eight saturate on some processors."""
    return Weight(integers(127, *shape, dtype=np.int8) - np.int8(63))


def scales(*shape: int) -> Weight:
    return Weight(positive(*shape) / 100)


def qlinear(op: str, shape: tuple[int, ...] = (64, 80, 80), **attributes: Any) -> Case:
    return contrib(op, lambda n: [octets(n, *shape), *GRID, *GRID], tolerance=STEP, **attributes)


def convolved(scale: int) -> list[Operand]:
    return [octets(scale, 64, 56, 56), *GRID, signed(64, 64, 3, 3), *WEIGHT_GRID, *GRID]


def nbits(rows: int, columns: int) -> list[Operand]:
    return [normal(rows, 1024), Weight(octets(columns, 32, 16)), scales(columns, 32)]


def quantized_lstm(scale: int) -> list[Operand]:
    grid = [floats(0.001), Weight(np.zeros(1, np.int8))]
    return [normal(50 * scale, 1, 128), signed(1, 128, 512), signed(1, 128, 512), *[None] * 5, *grid, *grid]


ELEMENTWISE = [
    *(
        node("QuantizeLinear", lambda n: [tokens(n), *GRID], domain=domain, tolerance=STEP)
        for domain in ("", MICROSOFT)
    ),
    *(
        node("DequantizeLinear", lambda n: [octets(n, 512, 768), *GRID], domain=domain)
        for domain in ("", MICROSOFT)
    ),
    node("DynamicQuantizeLinear", lambda n: [tokens(n)], outputs=3, tolerance=STEP),
    *(
        contrib(op, lambda n: [octets(n, 512, 768), *GRID, octets(n, 512, 768), *GRID, *GRID], tolerance=STEP)
        for op in ("QLinearAdd", "QLinearMul")
    ),
    qlinear("QLinearLeakyRelu"),
    qlinear("QLinearSigmoid"),
    contrib(
        "QLinearSoftmax",
        lambda n: [octets(4096 * n, 96), *GRID, scalar(1 / 256), scalar(0, np.uint8)],
        tolerance=0.05,
        sized=lambda _: {"opset": 13},
    ),
    qlinear("QLinearAveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    qlinear("QLinearGlobalAveragePool"),
    qlinear("QLinearReduceMean", axes=[2, 3], keepdims=1),
    contrib(
        "QLinearConcat",
        lambda n: [*GRID, octets(n, 64, 80, 80), *GRID, octets(n, 64, 80, 80), scalar(0.04), ZERO],
        axis=1,
        tolerance=STEP,
    ),
    contrib(
        "QLinearWhere",
        lambda n: [flags(n, 512, 768), octets(n, 512, 768), *GRID, octets(n, 512, 768), *GRID, *GRID],
        tolerance=STEP,
    ),
    contrib("NhwcMaxPool", lambda n: [octets(n, 112, 112, 64)], kernel_shape=[3, 3], strides=[2, 2]),
]

INT8 = [
    node("ConvInteger", lambda n: [octets(n, 64, 56, 56), Weight(octets(64, 64, 3, 3) // 2), ZERO]),
    *(node("QLinearConv", convolved, domain=domain, tolerance=STEP) for domain in ("", MICROSOFT)),
    node("MatMulInteger", lambda n: [octets(128 * n, 768), signed(768, 768), ZERO]),
    node("MatMulInteger", lambda n: [octets(1, 4096), signed(4096, 400 * n), ZERO], "one row"),
    node(
        "QLinearMatMul",
        lambda n: [octets(128 * n, 768), *GRID, signed(768, 768), *WEIGHT_GRID, *GRID],
        tolerance=STEP,
    ),
    contrib("DynamicQuantizeMatMul", lambda n: [normal(128 * n, 768), signed(768, 768), *WEIGHT_GRID]),
    contrib(
        "MatMulIntegerToFloat",
        lambda n: [octets(128 * n, 768), signed(768, 768), scalar(0.05), scalar(0.001), ZERO],
    ),
    contrib("QGemm", lambda n: [octets(128 * n, 768), *GRID, signed(768, 768), *WEIGHT_GRID]),
    contrib("DynamicQuantizeLSTM", quantized_lstm, hidden_size=128, tolerance=0.02),
]

BLOCKS = [
    contrib("MatMulNBits", lambda n: nbits(32 * n, 1024), K=1024, N=1024, block_size=32),
    contrib(
        "MatMulNBits",
        lambda n: nbits(1, 2048 * n),
        "one row",
        K=1024,
        block_size=32,
        sized=lambda n: {"N": 2048 * n},
    ),
    contrib(
        "MatMulBnb4",
        lambda n: [normal(32 * n, 1024), Weight(octets(1024 * 512)), scales(1024 * 16)],
        K=1024,
        N=1024,
        block_size=64,
        quant_type=1,
    ),
    contrib(
        "MatMulBlockQuantizedFp4Weight",
        lambda n: [
            normal(8 * n, 1024).astype(np.float16),
            Weight(octets(256, 512)),
            Weight(octets(256, 64) % 16 + 48),
            scalar(0.01),
        ],
        tolerance=0.02,
    ),
    contrib(
        "MatMulBlockQuantizedFp8Weight",
        lambda n: [
            normal(8 * n, 1024).astype(np.float16),
            Weight(weights(256, 1024).value.astype(FLOAT8)),
            scales(256, 8),
        ],
        tolerance=0.02,
    ),
    contrib(
        "GatherBlockQuantized",
        lambda n: [Weight(octets(8000, 384)), integers(8000, n, 512), scales(8000, 24)],
        block_size=32,
    ),
]

CASES = [*ELEMENTWISE, *INT8, *BLOCKS]
