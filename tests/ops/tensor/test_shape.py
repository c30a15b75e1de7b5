"""Operators that move elements without computing any."""

import numpy as np
import pytest

from support.harness import FLOATS, INTS, check_op, check_rejects, i64, rand

BIG = np.iinfo(np.int64)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS, np.bool_])
def test_every_type_moves(device, dtype):
    x = rand(2, 3, 4, dtype=dtype)
    check_op(device, "Transpose", [x], perm=[1, 2, 0])
    check_op(device, "Reshape", [x, i64([0, -1])])
    check_op(device, "Slice", [x, i64([2]), i64([0]), i64([2]), i64([-1])])
    check_op(device, "Concat", [x, x[:, :1]], axis=-2)
    check_op(device, "Split", [x, i64([1, 3])], axis=2, outputs=2)
    check_op(device, "Expand", [x[:1], i64([2, 3, 1, 1])])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3, 1)])
def test_scalars_and_empty_tensors(device, shape):
    x = rand(*shape)
    for op in ("Shape", "Size", "Identity", "Transpose", "Squeeze"):
        check_op(device, op, [x])
    check_op(device, "Shape", [x], start=-9, end=-1)
    check_op(device, "Flatten", [x], axis=len(shape))
    check_op(device, "Unsqueeze", [x, i64([-1, 0])])
    check_op(device, "Expand", [x, i64([2, 1, 1, 1, 1])])
    check_op(device, "Reshape", [x, i64([-1, 1])])


def test_empty_tensors_reshape_and_join_as_on_the_cpu_provider(device):
    check_op(device, "Reshape", [rand(0, 6), i64([-1, 2, 3])])
    check_op(device, "Reshape", [rand(3, 0), i64([0, 5])], allowzero=1)
    check_op(device, "Concat", [rand(2, 0), rand(2, 3), rand(2, 0)], axis=1)
    check_op(device, "Concat", [rand(0, 2), rand(0, 3)], axis=1)
    check_op(device, "Split", [rand(4), i64([0, 4, 0])], outputs=3)


def test_old_opsets_give_their_settings_as_attributes(device):
    x = rand(3, 1, 6)
    check_op(device, "Slice", [x], opset=9, starts=[1, -4], ends=[1000, -1], axes=[0, 2])
    check_op(device, "Squeeze", [x], opset=11, axes=[-2])
    check_op(device, "Unsqueeze", [x], opset=7, axes=[4, 1])
    check_op(device, "Split", [x], opset=11, axis=-1, split=[2, 4], outputs=2)
    check_op(device, "Split", [x], opset=13, outputs=3)
    check_op(device, "Split", [rand(7)], opset=18, num_outputs=3, outputs=3)


def test_random_slices(device):
    rng = np.random.default_rng(0)
    bounds = [BIG.min, BIG.max, *range(-7, 8)]
    steps = [-(2**40), -3, -2, -1, 1, 2, 3, 2**40]
    for _ in range(40):
        starts = i64(rng.choice(bounds, 2))
        ends = i64(rng.choice(bounds, 2))
        check_op(device, "Slice", [rand(5, 2, 4), starts, ends, i64([-1, 0]), i64(rng.choice(steps, 2))])


@pytest.mark.parametrize(
    ("op", "good", "bad", "message"),
    [
        ("Reshape", [[3, -1]], [[4, -1]], "cannot reshape"),
        ("Reshape", [[3, -1]], [[-1, -1]], "negative"),
        ("Reshape", [[3, -1]], [[0, 0, 0]], "no axis 2"),
        ("Squeeze", [[1]], [[0]], "not all of size 1"),
        ("Unsqueeze", [[1]], [[1, 1]], "twice"),
        ("Expand", [[6, 2]], [[5, 2]], "do not broadcast"),
        ("Expand", [[6, 2]], [[6, 2**31]], "limit"),
        ("Expand", [[6, 2]], [[2**22, 2**20, 6, 1]], "too many elements"),
        ("Expand", [[6, 2]], [[2**30, 2**30, 6, 2**30]], "too many elements"),
        ("Slice", [[0], [2], [0], [1]], [[0], [2], [0], [0]], "step is zero"),
        ("Slice", [[0], [2], [0], [1]], [[0], [2], [2], [1]], "out of range"),
    ],
)
def test_bad_shapes_are_errors(op, good, bad, message):
    x = rand(6, 1)
    check_rejects("cpu", op, [x, *map(i64, good)], [x, *map(i64, bad)], message)
