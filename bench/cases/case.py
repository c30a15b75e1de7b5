"""What a case is, and the operands that the families share."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray
from onnx import helper, numpy_helper

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

Tensor = NDArray[Any]
Feed = dict[str, Tensor]


@dataclass(frozen=True)
class Weight:
    """An operand that is part of the model."""

    value: Tensor


Operand = Tensor | Weight | None


@dataclass(frozen=True)
class Case:
    """`build` takes 1 or 10, and gives a job of that many times the realistic size."""

    op: str
    domain: str
    variant: str
    build: Callable[[int], tuple[onnx.ModelProto, Feed]]
    # Of the largest magnitude in the answer. For a random operator, of its mean and deviation.
    tolerance: float = 2e-3
    is_random: bool = False

    @property
    def name(self) -> str:
        prefix = {MICROSOFT: "microsoft.", ML: "ml."}.get(self.domain, "")
        return f"{prefix}{self.op}, {self.variant}" if self.variant else prefix + self.op


def _finish(graph: onnx.GraphProto, operands: dict[str, Operand], opset: int, ml_opset: int = 3) -> Any:
    feed = {}
    for name, operand in operands.items():
        if isinstance(operand, Weight):
            graph.initializer.append(numpy_helper.from_array(operand.value, name))
        elif operand is not None:
            feed[name] = operand
            dtype = helper.np_dtype_to_tensor_dtype(operand.dtype)
            # Unknown sizes keep ONNX Runtime from folding the operators that read only a shape.
            graph.input.append(helper.make_tensor_value_info(name, dtype, [None] * operand.ndim))
    opsets = [helper.make_opsetid(*pair) for pair in [("", opset), (MICROSOFT, 1), (ML, ml_opset)]]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def node(
    op: str,
    operands: Callable[[int], Sequence[Operand]],
    variant: str = "",
    *,
    domain: str = "",
    opset: int = 21,
    ml_opset: int = 3,
    outputs: int = 1,
    tolerance: float = 2e-3,
    is_random: bool = False,
    sized: Callable[[int], dict[str, Any]] = lambda _: {},
    **attributes: Any,
) -> Case:
    """One node. `sized` gives the attributes that depend on the size, or are too large to keep."""

    def build(scale: int) -> Any:
        given = {f"in{index}": operand for index, operand in enumerate(operands(scale))}
        inputs = ["" if operand is None else name for name, operand in given.items()]
        results = [f"out{index}" for index in range(outputs)]
        subject = helper.make_node(op, inputs, results, domain=domain, **attributes, **sized(scale))
        graph = helper.make_graph([subject], op, [], [onnx.ValueInfoProto(name=name) for name in results])
        return _finish(graph, given, opset, ml_opset)

    return Case(op, domain, variant, build, tolerance, is_random)


def contrib(op: str, operands: Callable[[int], Sequence[Operand]], variant: str = "", **rest: Any) -> Case:
    return node(op, operands, variant, domain=MICROSOFT, **rest)


def graph(op: str, body: str, operands: Callable[[int], dict[str, Operand]], variant: str = "") -> Case:
    """Nodes in ONNX's text syntax that give `y`, for an operator that cannot stand alone."""

    def build(scale: int) -> Any:
        return _finish(onnx.parser.parse_graph(f"g () => (y) {{ {body} }}"), operands(scale), 21)

    return Case(op, "", variant, build)


# Drawing every operand anew would take longer than the operators do. The length is a prime.
_NORMALS = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
_draws = itertools.count()


def normal(*shape: int) -> Tensor:
    start = next(_draws) * 7919 % 500_000
    size = math.prod(shape)
    if start + size <= _NORMALS.size:
        return _NORMALS[start : start + size].reshape(shape).copy()
    return np.resize(np.roll(_NORMALS, start), shape)


def positive(*shape: int) -> Tensor:
    return np.abs(normal(*shape)) + np.float32(0.5)


def integers(bound: int, *shape: int, dtype: Any = np.int64) -> Tensor:
    return np.asarray(np.random.default_rng(next(_draws)).integers(0, bound, shape, dtype))


def flags(*shape: int) -> Tensor:
    return normal(*shape) > 0


def octets(*shape: int) -> Tensor:
    return integers(256, *shape, dtype=np.uint8)


def image(scale: int) -> Tensor:
    """A convolutional network's activations."""
    return normal(scale, 64, 80, 80)


def tokens(scale: int) -> Tensor:
    """A transformer's activations."""
    return normal(scale, 512, 768)


def weights(*shape: int, spread: float = 0.05) -> Weight:
    return Weight(normal(*shape) * np.float32(spread))


def ints(*values: int) -> Weight:
    return Weight(np.array(values, np.int64))


def floats(*values: float) -> Weight:
    return Weight(np.array(values, np.float32))


def scalar(value: float, dtype: Any = np.float32) -> Weight:
    return Weight(np.array(value, dtype))
