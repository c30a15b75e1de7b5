import math

import numpy as np
import pytest

from support.element_types import SPECIALS, check_floats, some
from support.harness import FLOATS, INTS, check_op, check_rejects, f32, i64, mlx_session, node_model, rand

UNARY = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Floor": np.floor,
    "IsInf": np.isinf,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
FLOAT_BINARY = {
    "Div": np.divide,
    "Pow": np.power,
    "Mod": np.mod,
    "Sum": np.add,
    "Mean": lambda a, b: (a + b) / 2,
}
BITWISE = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
VALUES = np.concatenate([SPECIALS, rand(19)])


@pytest.mark.parametrize("op", UNARY)
def test_unary_floats(device, op):
    check_floats(device, op, [VALUES], UNARY[op], opset=22)
    for x in (f32(0.75), rand(2, 0, 3)):
        check_op(device, op, [x], opset=11)


@pytest.mark.parametrize("op", BINARY | FLOAT_BINARY)
def test_binary_floats(device, op):
    check_floats(device, op, [VALUES[:, None], VALUES], (BINARY | FLOAT_BINARY)[op], opset=28)
    for shapes in [((), ()), ((2, 0, 1), (3,))]:
        check_op(device, op, [rand(*shape) for shape in shapes], opset=28)


@pytest.mark.parametrize(
    "op", ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Less", "Greater"]
)
def test_opset_7(device, op):
    check_op(device, op, [rand(2, 3), rand(2, 3, seed=1)], opset=7)


@pytest.mark.parametrize("dtype", INTS)
def test_integers_are_exact_and_wrap(device, dtype):
    a = some(9, 1, dtype=dtype)
    b = some(20, dtype=dtype)
    for op, formula in (BINARY | BITWISE).items():
        check_op(device, op, [a, b], want=[formula(a, b)], constant=())
    signed = {"Neg": np.negative} if np.dtype(dtype).kind == "i" else {}
    for op, formula in {"Abs": np.abs, "Sign": np.sign, "BitwiseNot": np.invert, **signed}.items():
        check_op(device, op, [b], want=[formula(b)])


@pytest.mark.parametrize("dtype", INTS)
def test_integer_division(device, dtype):
    info = np.iinfo(dtype)
    a = np.append(some(12, dtype=dtype), np.array([info.min, info.max, 0], dtype))[:, None]
    b = np.append(some(12, dtype=dtype, seed=1), i64([-1]).astype(dtype))
    b = np.append(b[b != 0], np.array([info.min or 1], dtype))
    x = a.astype(object)
    y = b.astype(object)
    quotient = abs(x) // abs(y) * np.where((x < 0) != (y < 0), -1, 1).astype(object)
    for op, want, node in [("Div", quotient, {}), ("Mod", x % y, {}), ("Mod", x - quotient * y, {"fmod": 1})]:
        check_op(device, op, [a, b], want=[(want % 2**64).astype(np.uint64).astype(dtype)], **node)


@pytest.mark.parametrize(("op", "node"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_integer_division_by_zero_is_an_error(device, op, node):
    check_rejects(device, op, [i64([7]), i64([2])], [i64([7]), i64([2, 0])], "division by zero", **node)


def test_float_remainders(device):
    check_floats(device, "Mod", [VALUES[:, None], VALUES], np.fmod, fmod=1)
    model, feed = node_model("Mod", [f32([0, -0.0, 4, -4]), f32([-2, 2, -2, 2])], opset=28)
    assert np.signbit(mlx_session(model, device).run(None, feed)[0]).tolist() == [True, False, True, False]


def test_shapes_that_do_not_broadcast(device):
    check_rejects(device, "Add", [rand(3), rand(1)], [rand(3), rand(2)], "do not broadcast")


@pytest.mark.parametrize("exponent", [np.int32, np.int64, np.float32])
@pytest.mark.parametrize("base", [np.int32, np.int64, *FLOATS])
def test_pow_mixes_types(device, base, exponent):
    check_op(
        device, "Pow", [np.array([[-3], [-1], [1], [2]], base), np.array([-3, -2, 0, 1, 2, 5], exponent)]
    )
    for power in (2, 3):
        check_op(device, "Pow", [rand(5, dtype=base), np.array(power, exponent)])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("whole", [np.int32, np.int64])
def test_a_large_integer_exponent_keeps_its_parity(device, dtype, whole):
    base = np.array([[-1], [1], [-0.0], [-0.5], [-2], [-np.inf], [np.nan]], dtype)
    exponent = np.array([2**24 + 1, 2**24 + 2, -(2**24) - 1, 2**31 - 1, 2049, 0], whole)
    with np.errstate(all="ignore"):
        want = (base.astype(np.float64) ** exponent).astype(dtype)
    check_op(device, "Pow", [base, exponent], want=[want])


def test_an_exponent_of_a_wider_type_keeps_its_value(device):
    check_op(device, "Pow", [f32([-1, 1 + 2**-23]), np.float64([2**24 + 1, 2**24 + 1])])
    check_op(device, "Pow", [np.int32([[-1], [0], [1]]), i64([2**31, 2**32, 2**32 + 1])])
    check_op(device, "Pow", [np.int32([[-1], [1], [2]]), i64([-(2**32), -(2**32) - 1])])
    check_op(device, "Pow", [np.int32([[-1], [0], [1]]), f32([1e10, 2**23 + 1, np.inf])])


def test_pow_of_integers(device):
    check_op(device, "Pow", [i64([3, -7]), i64([39, 21])], want=[i64([3**39, -(7**21)])])
    check_op(device, "Pow", [i64([10, 17]), f32([0.5, 1.5])])


@pytest.mark.parametrize("op", ["Max", "Min", "Sum", "Mean"])
def test_any_number_of_operands(device, op):
    check_op(device, op, [rand(3)])
    check_op(device, op, [rand(2, 1, 3), rand(4, 1), rand(), rand(3)])


def test_half_mean_does_not_overflow(device):
    check_op(device, "Mean", [np.float16([60000])] * 2, want=[np.float16([60000])])


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_clip(device, dtype):
    x = VALUES.astype(dtype) if dtype in FLOATS else some(30, dtype=dtype)
    for bounds in [(1, 5), (5, 1), (None, 2), ([2],), ()]:
        check_op(
            device, "Clip", [x, *(None if bound is None else np.array(bound, dtype) for bound in bounds)]
        )


def test_clip_attributes_and_bad_bounds(device):
    for bounds in [{}, {"min": -0.5}, {"min": 0.0, "max": 6.0}]:
        check_op(device, "Clip", [f32(VALUES)], opset=7, **bounds)
    check_rejects(device, "Clip", [rand(2), f32(0)], [rand(2), rand(2)], "must be scalars")


def test_booleans(device):
    a = np.array([[False], [True]])
    b = np.array([False, True])
    for op in ("And", "Or", "Xor", "Equal"):
        check_op(device, op, [a, b])
    check_op(device, "Not", [a])


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS, np.bool_])
def test_where(device, dtype):
    inputs = [rand(5, 1, 1, dtype=bool), some(3, 1, dtype=dtype), some(4, dtype=dtype)]
    check_op(device, "Where", inputs, want=[np.where(*inputs)])


@pytest.mark.parametrize("negative", [0, 1])
@pytest.mark.parametrize("positive", [0, 1])
def test_is_inf_signs(device, negative, positive):
    check_op(device, "IsInf", [f32(VALUES)], detect_negative=negative, detect_positive=positive)


@pytest.mark.parametrize("dtype", INTS)
def test_shifts_past_the_width(device, dtype):
    inputs = [some(9, 1, dtype=dtype), i64([0, 1, 7, 8, 15, 16, 31, 32, 63, 64, 65, -1]).astype(dtype)]
    check_op(device, "BitShift", inputs, want=[np.left_shift(*inputs)], direction="LEFT", opset=28)
    check_op(device, "BitShift", inputs, want=[np.right_shift(*inputs)], direction="RIGHT", opset=28)
