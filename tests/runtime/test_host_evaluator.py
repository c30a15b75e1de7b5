"""Whatever the host can evaluate, it evaluates as MLX does."""

import numpy as np
import pytest
from onnx import helper

from support.element_types import SPECIALS, some
from support.harness import (
    FLOATS,
    INTS,
    assert_close,
    check,
    counting,
    f32,
    i64,
    mlx_session,
    node_model,
    parse,
    rand,
)

NUMERIC = [*FLOATS, *INTS]
SIGNED = [*FLOATS, np.int8, np.int16, np.int32, np.int64]
WIDE = [*FLOATS, np.int32, np.uint32, np.int64, np.uint64]
ALL = [*NUMERIC, np.bool_]
UNFOLDED = {"optimization.disable_specified_optimizers": "ConstantFolding"}


class Case:
    """Draws the operands and attributes of one node."""

    def __init__(self, seed, dtype):
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype
        self.dims = self.rng.choice([0, 1, 2, 3, 4], self.int(1, 3), p=[0.04, 0.2, 0.26, 0.25, 0.25]).tolist()
        self.axis = self.int(-len(self.dims), len(self.dims) - 1)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def tensor(self, dims=None, dtype=None):
        dims = self.dims if dims is None else dims
        dtype = dtype or self.dtype
        x = some(*dims, dtype=dtype, seed=self.int(0, 999))
        specials = self.rng.choice(SPECIALS, dims)
        return np.where(self.rng.random(dims) < 0.3, specials, x).astype(dtype) if dtype in FLOATS else x

    def broadcast(self, dtype=None):
        return self.tensor([dim if self.int(0, 2) else 1 for dim in self.dims[self.int(0, 2) :]], dtype)

    def divisor(self):
        x = self.broadcast()
        return x if self.dtype in FLOATS else np.where(x == 0, np.ones_like(x), x)

    def axes(self):
        return i64(self.rng.permutation(len(self.dims))[: self.int(0, 3)] - len(self.dims) * self.int(0, 1))

    def cast(self):
        target = ALL[self.int(0, len(ALL) - 1)]
        in_range = abs(9 * rand(*self.dims, dtype=self.dtype)) if self.dtype in FLOATS else None
        x = self.tensor() if in_range is None or target not in INTS else in_range
        return [x], {"to": helper.np_dtype_to_tensor_dtype(np.dtype(target))}

    def slice(self):
        bounds = [i64([self.int(-5, 5)]), i64([self.int(-5, 5)])]
        return [self.tensor(), *bounds, i64([self.axis]), i64([self.rng.choice([-2, -1, 1, 2])])], {}

    def gather(self):
        self.dims[self.axis] += 1
        indices = self.rng.integers(-self.dims[self.axis], self.dims[self.axis], [2] * self.int(0, 2))
        return [self.tensor(), i64(indices)], {"axis": self.axis}

    def reduction(self):
        attributes = {"keepdims": self.int(0, 1), "noop_with_empty_axes": self.int(0, 1)}
        return [self.tensor(), self.axes()], attributes


def unary(case):
    return [case.tensor()], {}


def binary(case):
    return [case.broadcast(), case.broadcast()], {}


HOST_OPERATORS = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Max", "Min", "Equal"], (NUMERIC, binary)),
    **dict.fromkeys(["Less", "LessOrEqual", "Greater", "GreaterOrEqual"], (NUMERIC, binary)),
    **dict.fromkeys(["And", "Or", "Xor"], ([np.bool_], binary)),
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], (INTS, binary)),
    **dict.fromkeys(["Sqrt", "Reciprocal", "Floor", "Ceil", "Round"], (FLOATS, unary)),
    **dict.fromkeys(["Shape", "Size", "Identity", "Squeeze"], (ALL, unary)),
    **dict.fromkeys(["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"], (WIDE, Case.reduction)),
    "Not": ([np.bool_], unary),
    "Neg": (SIGNED, unary),
    "Abs": (NUMERIC, unary),
    "Div": (NUMERIC, lambda c: ([c.tensor(), c.divisor()], {})),
    "Mod": (NUMERIC, lambda c: ([c.tensor(), c.divisor()], {"fmod": c.int(0, 1)})),
    "Clip": (NUMERIC, lambda c: ([c.tensor(), c.tensor([]), c.tensor([])][: c.int(1, 3)], {})),
    "Where": (ALL, lambda c: ([c.broadcast(np.bool_), c.broadcast(), c.broadcast()], {})),
    "Cast": (ALL * 4, Case.cast),
    "Reshape": (ALL, lambda c: ([c.tensor(), i64([1, *c.dims[::-1]])], {"allowzero": 1})),
    "Flatten": (ALL, lambda c: ([c.tensor()], {"axis": c.axis})),
    "Unsqueeze": (ALL, lambda c: ([c.tensor(), i64([c.axis])], {})),
    "Transpose": (ALL, lambda c: ([c.tensor()], {"perm": c.rng.permutation(len(c.dims)).tolist()})),
    "Expand": (ALL, lambda c: ([c.broadcast(), i64([2, *c.dims])], {})),
    "Concat": (ALL, lambda c: ([c.tensor(), c.tensor(), c.tensor()], {"axis": c.axis})),
    "Slice": (ALL, Case.slice),
    "Gather": (ALL, Case.gather),
}


def run(device, op, inputs, constant, attributes):
    """The node's result, and whether any kernel ran. A view launches none, but comparing it does."""
    model, feed = node_model(op, inputs, constant=constant, opset=28, **attributes)
    model.graph.node.append(helper.make_node("Equal", ["out0", "out0"], ["same"]))
    model.graph.output.add(name="same")
    session = mlx_session(model, device, UNFOLDED)
    with counting() as moved:
        result, _ = session.run(None, feed)
    return result, moved["kernels"] > 0


@pytest.mark.parametrize("op", HOST_OPERATORS)
def test_host_agrees_with_mlx(device, op):
    dtypes, make = HOST_OPERATORS[op]
    for seed, dtype in enumerate(dtypes * -(-8 // len(dtypes))):
        inputs, attributes = make(Case([seed, len(device), *op.encode()], dtype))
        if device != "cpu" and (dtype == np.float64 or attributes.get("to") == 11):
            continue
        on_host, launched = run(device, op, inputs, range(len(inputs)), attributes)
        assert not launched, (inputs, attributes)
        on_mlx, launched = run(device, op, inputs, (), attributes)
        assert launched or op in ("Shape", "Size")
        # The order of a float sum or product is free.
        assert_close([on_host], [on_mlx], None if op in ("ReduceSum", "ReduceProd") else 0)


@pytest.mark.parametrize("dtype", [*FLOATS[:2], np.int16, np.int64])
def test_a_short_range_starts_like_a_long_one(device, dtype):
    start = np.array(-3.3).astype(dtype)
    delta = np.array(1.7).astype(dtype)
    short, launched = run(device, "Range", [start, np.array(99, dtype), delta], (), {})
    assert not launched
    long, launched = run(device, "Range", [start, np.array(999, dtype), delta], (), {})
    assert launched
    assert_close([short], [long[: len(short)]], 0 if device != "gpu" else None)


def test_shape_arithmetic_needs_no_read_back(device):
    model = parse(
        """g (float[A, B] x) => (float[C] y) {
            dims = Shape(x)
            ones = ConstantOfShape<value = int64[1] {1}>(dims)
            count = ReduceSum<keepdims = 0>(ones)
            length = Cast<to = 1>(count)
            third = Div(length, three)
            up = Ceil(third)
            whole = Cast<to = 7>(up)
            odd = Mod(whole, two)
            is_odd = Equal(odd, one)
            limit = Where(is_odd, whole, count)
            clipped = Clip(limit, two)
            steps = Range(one, clipped, one)
            last = ReduceMax(steps)
            y = Expand(three, last)
        }""",
        one=i64(1),
        two=i64(2),
        three=f32(3),
    )
    with counting() as moved:
        check(model, device, {"x": rand(2, 4)}, {"x": rand(3, 4)})
    assert (moved["read_backs"], moved["kernels"]) == (0, 0)
