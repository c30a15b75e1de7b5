import numpy as np
import pytest

from support.harness import check, check_op, check_rejects, counting, f32, i64, parse, rand


@pytest.mark.parametrize(
    "x",
    [
        rand(3, 4, 2, dtype=np.bool_),
        f32([0, -0.0, np.nan, 1e-30]),
        i64([[0, 2**32]]),
        f32(2),
        f32(0),
        rand(2, 0),
        np.float16([0, 1]),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_non_zero(device, x):
    check_op(device, "NonZero", [x])


@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}], ids=str)
@pytest.mark.parametrize("condition", [[1, 1, 0, 1], [0, 1], [0, 0], [], [1, 0, 1, 1, 1, 1]], ids=str)
def test_compress(device, axis, condition):
    check_op(device, "Compress", [rand(4, 2, 5), np.array(condition, bool)], **axis)


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize(
    ("x", "axis"),
    [
        (rand(5, 6, dtype=np.int64) * 2**53 + rand(5, 6, dtype=np.bool_), {}),
        (f32([2, -0.0, 1, 0, 2, -np.inf]), {}),
        (f32([]), {}),
        (rand(12, 2, dtype=np.bool_).astype(np.int8), {"axis": 0}),
        (rand(2, 20, 2, dtype=np.bool_).astype(np.float32), {"axis": -2}),
    ],
)
def test_unique(device, x, axis, ordered):
    check_op(device, "Unique", [x], outputs=4, sorted=ordered, **axis)


def test_unique_puts_every_nan_last(device):
    want = [f32([1, 2, np.nan]), i64([3, 1, 0])]
    check_op(device, "Unique", [f32([np.nan, 2, np.nan, 1])], outputs=2, want=want)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    "limits",
    [
        [],
        [i64([3])],
        [i64([-1])],
        [i64(2**62), f32(0.2)],
        [i64([9]), f32([0.4]), f32([0.5])],
        [i64(5), None, f32(9)],
    ],
)
def test_non_max_suppression(device, centred, limits):
    # Rounding makes ties among the scores, and boxes without an area.
    boxes = np.round(rand(2, 40, 4) * 3)
    scores = np.round(rand(2, 3, 40) * 2) / 2
    check_op(device, "NonMaxSuppression", [boxes, scores, *limits], center_point_box=centred)


def test_non_max_suppression_of_nothing_and_of_bad_input(device):
    check_op(device, "NonMaxSuppression", [rand(1, 0, 4), rand(1, 2, 0), i64(3)])
    good = [rand(1, 3, 4), rand(1, 2, 3), i64(3), f32(0.5)]
    check_rejects(device, "NonMaxSuppression", good, [rand(1, 4, 4), *good[1:]], "do not fit")
    check_rejects(device, "NonMaxSuppression", good, [*good[:3], f32(1.5)], "iou_threshold")


def test_a_selection_that_changes_size_costs_one_read_back(device):
    model = parse(
        """g (float[N, 2] x) => (float[K] y) {
            positive = Greater(x, zero)
            found = NonZero(positive)
            tuples = Transpose(found)
            kept = GatherND(x, tuples)
            y = Exp(kept)
        }""",
        zero=f32(0),
    )
    feeds = [{"x": rand(500, 2)}, {"x": -abs(rand(500, 2))}, {"x": abs(rand(500, 2))}]
    session = check(model, device, *feeds)
    with counting() as moved:
        for feed in feeds:
            session.run(None, feed)
    assert moved["read_backs"] <= 3
