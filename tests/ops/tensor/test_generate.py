import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from support.element_types import check_floats
from support.harness import FLOATS, INTS, check_op, check_rejects, f32, i64, rand


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS, np.bool_])
def test_constant_of_shape(device, dtype):
    value = numpy_helper.from_array(np.array([np.iinfo(dtype).max if dtype in INTS else 1.5], dtype))
    for dims in ([2, 3], [40, 30]):
        check_op(device, "ConstantOfShape", [i64(dims)], value=value)


def test_constant_of_odd_shapes(device):
    for dims in ([], [2, 0], [300]):
        check_op(device, "ConstantOfShape", [i64(dims)], opset=9)
    check_rejects(device, "ConstantOfShape", [i64([2])], [i64([-2])], "negative")
    check_rejects(device, "ConstantOfShape", [i64([2])], [i64([2**40])], "limit")


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
def test_range(device, dtype):
    for bounds in [
        (0, 5, 1),
        (0, 999, 1),
        (10, 3, -3),
        (10, 4, -3),
        (4, 4, 1),
        (4, 3, 2),
        (-30000, 30000, 7),
    ]:
        check_op(device, "Range", [np.array(bound, dtype) for bound in bounds], opset=11)


def test_range_past_32_bits(device):
    for count in (3, 300):
        want = 2**60 + 1 + 2**33 * np.arange(count)
        check_op(device, "Range", [want[0], want[-1] + 1, i64(2**33)], want=[want])


def test_range_of_fractions(device):
    for limit in (2, 1500):
        check_floats(device, "Range", [f32(-1), f32(limit), f32(0.25)], np.arange, opset=27)
    check_op(device, "Range", [f32(0.1), f32(0.4), f32(0.1)])


@pytest.mark.parametrize(
    ("limit", "delta", "message"),
    [(1, 0, "delta is zero"), (np.nan, 1, "not finite"), (1e30, 1, "limit"), ([1, 2], 1, "scalars")],
)
def test_range_rejects(device, limit, delta, message):
    check_rejects(device, "Range", [f32(0), f32(3), f32(1)], [f32(0), f32(limit), f32(delta)], message)


@pytest.mark.parametrize("k", [0, 1, -2, 4, -3, 2**40, -(2**40)])
def test_eye_like(device, k):
    check_op(device, "EyeLike", [rand(3, 4, dtype=np.int32)], k=k)
    check_op(device, "EyeLike", [rand(0, 4)], k=k, dtype=TensorProto.INT64)


def test_eye_like_needs_a_matrix(device):
    check_rejects(device, "EyeLike", [rand(2, 2)], [rand(2)], "not a matrix")
