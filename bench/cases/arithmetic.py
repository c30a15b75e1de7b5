"""Elementwise operators, reductions, products and signals."""

import numpy as np

from .case import (
    Tensor,
    Weight,
    contrib,
    flags,
    image,
    integers,
    ints,
    node,
    normal,
    positive,
    scalar,
    tokens,
    weights,
)

OF_ANY_NUMBER = """Neg Abs Floor Ceil Round Sign Exp Erf Sin Cos Atan Sinh Cosh Tanh Asinh IsNaN
    IsInf Relu LeakyRelu ThresholdedRelu Shrink Elu Selu Celu
    Sigmoid HardSigmoid HardSwish Softsign Softplus Mish Gelu"""
OF_TWO = "Add Sub Mul Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual"
REDUCTIONS = "ReduceSum ReduceMax ReduceMin ReduceMean ReduceL1 ReduceSumSquare ReduceL2 ReduceLogSumExp"


def words(scale: int) -> Tensor:
    return integers(30, scale, 512, 768, dtype=np.uint32)


def near_one(*shape: int) -> Tensor:
    return 1 + normal(*shape) / 100


def well_conditioned(count: int, side: int) -> Tensor:
    return np.eye(side, dtype=np.float32) + normal(count, side, side) / side


ELEMENTWISE = [
    *(node(op, lambda n: [image(n)]) for op in OF_ANY_NUMBER.split()),
    *(node(op, lambda n: [positive(n, 512, 768) + 1]) for op in ("Sqrt", "Reciprocal", "Log", "Acosh")),
    *(node(op, lambda n: [tokens(n) / 8]) for op in ("Tan", "Asin", "Acos", "Atanh")),
    *(node(op, lambda n: [tokens(n), tokens(n)]) for op in OF_TWO.split()),
    *(node(op, lambda n: [flags(n, 512, 768), flags(n, 512, 768)]) for op in ("And", "Or", "Xor")),
    *(node(op, lambda n: [words(n), words(n)]) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    node("Add", lambda n: [image(n), weights(64, 1, 1)], "by channel"),
    node("Add", lambda n: [integers(99, n, 512, 768), integers(99, 768)], "int64"),
    node("Div", lambda n: [tokens(n), positive(n, 512, 768)]),
    node("Pow", lambda n: [positive(n, 512, 768), scalar(1.5)]),
    node("Pow", lambda n: [tokens(n), scalar(2)], "square"),
    node("Mod", lambda n: [integers(9999, n, 512, 768), scalar(7, np.int64)]),
    node("Clip", lambda n: [image(n), scalar(0), scalar(6)]),
    node("Not", lambda n: [flags(n, 512, 768)]),
    node("Where", lambda n: [flags(n, 512, 768), tokens(n), tokens(n)]),
    node("BitwiseNot", lambda n: [words(n)]),
    node("BitShift", lambda n: [words(n), words(n)], direction="LEFT"),
    node("Cast", lambda n: [tokens(n)], "to float16", to=10),
    node("Cast", lambda n: [integers(99, n, 512, 768)], "from int64", to=1),
    node("CastLike", lambda n: [tokens(n), integers(9, 1, dtype=np.int32)]),
    node("BitCast", lambda n: [tokens(n)], opset=26, to=6),
    node("PRelu", lambda n: [image(n), weights(64, 1, 1)]),
    node("Swish", lambda n: [image(n)], opset=24),
    node("SwiGLU", lambda n: [tokens(n), tokens(n)], opset=28),
    *(contrib(op, lambda n: [tokens(n)]) for op in ("Gelu", "QuickGelu")),
    *(contrib(op, lambda n: [tokens(n), weights(768)]) for op in ("BiasGelu", "FastGelu")),
    contrib("BiasSplitGelu", lambda n: [normal(n, 256, 2560), weights(2560)]),
    contrib("BiasAdd", lambda n: [normal(n, 1024, 320), weights(320), normal(n, 1024, 320)]),
    *(
        node(op, lambda n: [image(n)], opset=9, alpha=0.5, beta=0.5)
        for op in ("Affine", "ScaledTanh", "ParametricSoftplus")
    ),
    node("Scale", lambda n: [image(n)], opset=9, scale=0.5),
    node("ImageScaler", lambda n: [normal(n, 3, 384, 384)], opset=9, scale=0.5, bias=[1.0, 2.0, 3.0]),
]

ALONG_AXES = [
    *(node(op, lambda n: [tokens(n), ints(-1)]) for op in REDUCTIONS.split()),
    node("ReduceProd", lambda n: [near_one(n, 512, 768), ints(-1)]),
    node("ReduceLogSum", lambda n: [positive(n, 512, 768), ints(-1)]),
    node("ReduceSum", lambda n: [positive(n, 512, 768)], "all axes"),
    node("ReduceSum", lambda n: [integers(9, n, 512, 768), ints(-1)], "int64"),
    node("ReduceMax", lambda n: [tokens(n)], "all axes"),
    node("ReduceMax", lambda n: [normal(n, 100_000, 4), ints(-1)], "short rows"),
    node("ReduceMean", lambda n: [tokens(n), ints(1)], "middle axis"),
    node("ReduceMean", lambda n: [image(n), ints(0, 2, 3)], "by channel"),
    node("CumSum", lambda n: [tokens(n), scalar(-1, np.int64)]),
    node("CumSum", lambda n: [tokens(n), scalar(1, np.int64)], "middle axis"),
    node("CumProd", lambda n: [near_one(n, 512, 768), scalar(-1, np.int64)], opset=26),
    *(node(op, lambda n: [tokens(n)], axis=-1) for op in ("ArgMax", "ArgMin", "Hardmax")),
    node("ArgMax", lambda n: [image(n)], "over channels", axis=1),
    node("TopK", lambda n: [normal(8, 15_000 * n), ints(5)], "5 of a vocabulary", outputs=2),
    node("TopK", lambda n: [normal(n, 25_200), ints(1000)], "1,000 detections", outputs=2),
    node("TopK", lambda n: [normal(2048 * n, 64), ints(8)], "8 of 64 experts", outputs=2),
    *(node(op, lambda n: [tokens(n)]) for op in ("Softmax", "LogSoftmax")),
    node("Softmax", lambda n: [image(n)], "over channels", axis=1),
]

PRODUCTS = [
    node("MatMul", lambda n: [normal(128 * n, 768), weights(768, 768)]),
    node("MatMul", lambda n: [normal(12 * n, 128, 64), normal(12 * n, 64, 128)], "stacks"),
    node("MatMul", lambda n: [normal(1, 4096), weights(4096, 400 * n)], "one row"),
    node(
        "MatMul",
        lambda n: [normal(1, 4096).astype(np.float16), Weight(normal(4096, 400 * n).astype(np.float16))],
        "one row of float16",
        tolerance=2e-2,
    ),
    node("MatMul", lambda n: [normal(64 * n, 256).astype(float), normal(256, 256).astype(float)], "float64"),
    node("MatMul", lambda n: [integers(9, 64 * n, 256), integers(9, 256, 256)], "int64"),
    node(
        "MatMul",
        lambda n: [integers(9, 64 * n, 256, dtype=np.int32), integers(9, 256, 256, dtype=np.int32)],
        "int32",
    ),
    node("Gemm", lambda n: [normal(128 * n, 768), weights(768, 768), weights(768)], transB=1),
    contrib(
        "FusedGemm", lambda n: [normal(128 * n, 768), weights(768, 768), weights(768)], activation="Relu"
    ),
    contrib(
        "FusedMatMul", lambda n: [normal(12 * n, 128, 64), normal(12 * n, 128, 64)], transB=1, alpha=0.125
    ),
    node("Einsum", lambda n: [normal(n, 128, 12, 64), normal(n, 128, 12, 64)], equation="bqhd,bkhd->bhqk"),
    node("Einsum", lambda n: [normal(16 * n, 256, 256)], "traces", equation="bii->b"),
    node("Det", lambda n: [well_conditioned(n, 256)], "256 by 256"),
    node("Det", lambda n: [well_conditioned(10_000 * n, 3)], "3 by 3"),
]

SIGNALS = [
    node("DFT", lambda n: [normal(100 * n, 512, 1)], opset=17, axis=1),
    node("STFT", lambda n: [normal(1, 16_000 * n, 1), scalar(160, np.int64), weights(512)]),
    *(node(op, lambda n: [np.array(2048 * n)]) for op in ("HannWindow", "HammingWindow", "BlackmanWindow")),
    node(
        "MelWeightMatrix",
        lambda n: [np.array(80), np.array(512 * n), scalar(16_000, np.int64), scalar(0), scalar(7600)],
    ),
]

CASES = [*ELEMENTWISE, *ALONG_AXES, *PRODUCTS, *SIGNALS]
