import numpy as np
import pytest

from support.element_types import check_floats, some
from support.harness import INTS, check_op, check_rejects, f32, i64, rand


@pytest.mark.parametrize(("op", "formula"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_index_of_the_extreme(device, op, formula):
    ties = rand(3, 9, 4).round()
    check_floats(device, op, [ties], lambda x: formula(x, 0), keepdims=0)
    for dtype in INTS:
        x = some(4, 9, dtype=dtype)
        check_op(device, op, [x], want=[formula(x, 1, keepdims=True)], axis=1)
    for axis in (0, 1, -1):
        check_op(device, op, [ties], axis=axis, select_last_index=1)
    check_op(device, op, [ties], opset=7)
    check_op(device, op, [f32([[np.inf, -np.inf]] * 2)])
    check_op(device, op, [f32(1)])
    check_op(device, op, [rand(2, 0)], select_last_index=1)
    check_rejects(device, op, [rand(1, 2)], [rand(0, 2)], "is empty")


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_the_lower_index(device, largest):
    x = rand(5, 40, 3).round()
    for axis, count in [(1, 7), (1, 40), (0, 1), (-1, 0)]:
        check_op(device, "TopK", [x, i64([count])], outputs=2, axis=axis, largest=largest)
    check_op(device, "TopK", [rand(0, 3), i64([2])], outputs=2, largest=largest)
    specials = f32([1, np.nan, -np.inf, 0, np.nan, -0.0, np.inf])
    check_op(device, "TopK", [specials, i64([7])], outputs=2, largest=largest)


@pytest.mark.parametrize("dtype", INTS)
def test_top_k_of_integers(device, dtype):
    x = np.append(some(20, dtype=dtype), np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    order = np.argsort(-x.astype(object), kind="stable")
    check_op(device, "TopK", [x, i64([22])], want=[x[order], order], outputs=2)


def test_top_k_of_floats(device):
    def top(x, _):
        return -np.sort(-x)[:, :3], np.argsort(-x, kind="stable")[:, :3]

    check_floats(device, "TopK", [rand(2, 9), i64([3])], top, outputs=2, opset=24)
    check_op(device, "TopK", [rand(2, 9)], outputs=2, opset=7, k=4)


@pytest.mark.parametrize(
    ("count", "message"), [([4], "cannot take"), ([-1], "cannot take"), ([1, 1], "one element")]
)
def test_top_k_rejects(device, count, message):
    check_rejects(device, "TopK", [rand(3), i64([3])], [rand(3), i64(count)], message, outputs=2)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("largest", [0, 1])
def test_a_few_of_a_long_axis_break_ties_by_index(device, largest, dtype):
    x = np.round(rand(2, 5003, 3) * 2).astype(dtype)
    # One row is all ties with the padding of its last block, and another has its best there.
    limits = (-np.inf, np.inf) if dtype == np.float32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x[0, :, 0] = limits[1 - largest]
    x[1, -2:, 1] = limits[largest]
    check_op(device, "TopK", [x, i64([7])], outputs=2, axis=1, largest=largest)
