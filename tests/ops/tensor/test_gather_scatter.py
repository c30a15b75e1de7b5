import numpy as np
import pytest

from support.harness import (
    FLOATS,
    INTS,
    assert_close,
    check,
    check_op,
    check_rejects,
    counting,
    f32,
    i64,
    mlx_session,
    node_model,
    parse,
    rand,
)

TYPES = [*FLOATS, *INTS, np.bool_]
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def indices(shape, dims, dtype=np.int64):
    """Both signs, for one axis of size `dims` or for tuples into several."""
    dims = np.array(dims)
    return np.random.default_rng(shape).integers(-dims, dims, shape).astype(dtype)


def wide(*shape, dtype, seed=0):
    """Like `rand`, with 64-bit integers that need their upper half."""
    x = rand(*shape, dtype=dtype, seed=seed)
    return x * dtype(2**33 + 1) if dtype in (np.int64, np.uint64) else x


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_moves_unchanged(device, dtype):
    x = wide(4, 3, dtype=dtype)
    check_op(device, "Gather", [x, i64([[-1, 0]])], axis=1)
    check_op(device, "GatherElements", [x, indices((2, 3), 4)])
    check_op(device, "GatherND", [x, i64([[3, -1], [0, 0]])])
    check_op(device, "ScatterND", [x, i64([[-1], [1]]), wide(2, 3, dtype=dtype)])
    check_op(device, "ScatterElements", [x, i64([[2, 0], [-1, 1]]), wide(2, 2, dtype=dtype)], axis=1)


@pytest.mark.parametrize(
    ("op", "data", "index", "attributes"),
    [
        ("Gather", (3, 4, 2), i64(-2), {"axis": -2}),
        ("Gather", (3, 4), indices((2, 1, 3), 4, np.int32), {"axis": 1}),
        ("Gather", (3, 4), i64([]), {}),
        ("Gather", (0, 4), i64([]), {}),
        ("Gather", (0, 4), i64([1]), {"axis": 1}),
        ("GatherElements", (3, 4, 5), indices((2, 7, 1), 4, np.int32), {"axis": -2}),
        ("GatherElements", (3, 4), indices((0, 2), 4), {"axis": 1}),
        ("GatherND", (3, 4, 5), indices((2, 6, 2), [3, 4]), {}),
        ("GatherND", (3, 4, 5), indices((3,), [3, 4, 5]), {}),
        ("GatherND", (3, 4, 5), indices((3, 2, 1), [4]), {"batch_dims": 1}),
        ("GatherND", (3, 4, 5, 2), indices((3, 4, 2), [5, 2]), {"batch_dims": 2}),
        ("GatherND", (3, 4), indices((0, 2), [3, 4]), {}),
        ("GatherND", (3, 0), i64([[2]]), {}),
        ("GatherND", (2,) * 12, indices((3, 12), 2), {}),
    ],
)
def test_gather_shapes(device, op, data, index, attributes):
    check_op(device, op, [rand(*data), index], **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(
    ("op", "data", "index", "updates", "attributes"),
    [
        ("Scatter", (3, 4), i64([[2, -4]]), (1, 2), {"axis": -1, "opset": 9}),
        ("ScatterElements", (1,), np.int32([0]), (1,), {}),
        ("ScatterElements", (3, 4), indices((0, 2), 3), (0, 2), {}),
        ("ScatterElements", (2,) * 12, indices((1,) + (2,) * 11, 2), (1,) + (2,) * 11, {}),
        ("ScatterND", (3, 4, 2), i64([[[0, -1]], [[-1, 2]]]), (2, 1, 2), {"opset": 11}),
        ("ScatterND", (3, 4), i64([1, 2]), (), {}),
        ("ScatterND", (3, 4), indices((0, 1), 3), (0, 4), {}),
    ],
)
def test_scatter_shapes(device, op, data, index, updates, attributes, dtype):
    check_op(device, op, [wide(*data, dtype=dtype), index, wide(*updates, dtype=dtype, seed=1)], **attributes)


def test_one_constant_index_is_a_view(device):
    model, feed = node_model("Gather", [rand(4, 300), i64([[-1]])], constant=[1])
    session = mlx_session(model, device)
    with counting() as moved:
        assert_close(session.run(None, feed), [feed["in0"][None, 3:]])
    assert moved["kernels"] == 0
    check_rejects(
        device, "Gather", [rand(4, 300), i64(3)], [rand(3, 300), i64(3)], "index 3 is outside", constant=[1]
    )


def test_empty_tuples_address_the_whole_tensor(device):
    x = rand(3, 2)
    updates = rand(2, 3, 2)
    none = np.zeros((2, 0), np.int64)
    check_op(device, "ScatterND", [x, none, updates], reduction="add", want=[x + updates.sum(0)])


@pytest.mark.parametrize("reduction", UFUNCS)
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.int32, np.int64, np.uint64, np.bool_])
def test_reductions_take_in_every_repeated_index(device, dtype, reduction):
    x = wide(5, 3, dtype=dtype)
    rows = indices((11, 1), 4)
    columns = indices((4, 9), 3)
    for op, index, where, updates, axis in [
        ("ScatterND", rows, rows[:, 0], wide(11, 3, dtype=dtype), {}),
        ("ScatterElements", columns, (np.arange(4)[:, None], columns), wide(4, 9, dtype=dtype), {"axis": 1}),
    ]:
        want = x.astype(np.float32 if dtype == np.float16 else dtype)
        UFUNCS[reduction].at(want, where, updates)
        check_op(device, op, [x, index, updates], reduction=reduction, want=[want.astype(dtype)], **axis)


def test_half_precision_counts_do_not_stall(device):
    inputs = [np.zeros(1, np.float16), np.zeros(4096, np.int64), np.ones(4096, np.float16)]
    check_op(device, "ScatterElements", inputs, reduction="add", want=[np.float16([4096])])


def test_a_scatter_leaves_its_operand_alone(device):
    model = parse(
        """g (float[4, 2] x, int64[1, 1] at, float[1, 2] row)
            => (float[4, 2] y, float[4, 2] z, float[4, 2] w) {
            twice = Add(x, x)
            y = ScatterND(x, at, row)
            changed = ScatterND(twice, at, row)
            z = Sub(changed, twice)
            w = ScatterND(weight, at, row)
        }""",
        weight=rand(4, 2, seed=1),
    )
    x = rand(4, 2)
    check(model, device, *({"x": x, "at": i64([[at]]), "row": f32([[7, 8]])} for at in (0, 3)))
    np.testing.assert_array_equal(x, rand(4, 2))


# An operator, good indices into data of [3, 4], and any updates.
INDEXED = [
    ("Gather", [0, 2], []),
    ("GatherElements", [[0, 2]], []),
    ("GatherND", [[0, 3], [2, 1]], []),
    ("ScatterElements", [[0, 2]], [rand(1, 2)]),
    ("ScatterND", [[0, 3], [2, 1]], [rand(2)]),
]


@pytest.mark.parametrize("source", ["given", "computed", "constant"])
@pytest.mark.parametrize(("op", "good", "updates"), INDEXED)
def test_an_index_out_of_range_fails_without_a_read_back(device, op, good, updates, source):
    x = rand(3, 4)
    good = i64(good)
    want = mlx_session(node_model(op, [x, good, *updates])[0], device).run(
        None, node_model(op, [x, good, *updates])[1]
    )
    for value in (3, -4, 2**32, -(2**63)):
        bad = good.copy()
        bad.flat[0] = value
        model, feed = node_model(op, [x, bad, *updates], constant=[1] if source == "constant" else [])
        if source == "computed":
            model.graph.node[0].input[1] = "computed"
            model.graph.node.insert(0, parse("g () => () { computed = Max(in1, in1) }").graph.node[0])
        session = mlx_session(model, device)
        with (
            counting() as moved,
            pytest.raises(Exception, match=rf'node "subject" \({op}\).*index.* outside'),
        ):
            session.run(None, feed)
        assert moved["read_backs"] == 0
        if source != "constant":
            assert_close(session.run(None, {**feed, "in1": good}), want)


@pytest.mark.parametrize(
    ("op", "good", "bad", "message"),
    [
        ("Gather", [rand(3), i64([0])], [rand(0), i64([0])], "outside"),
        ("GatherElements", [rand(3, 2), i64([[0]])], [rand(3, 2), i64([[0, 0, 0]])], "do not fit"),
        ("GatherElements", [rand(3, 2), i64([[0]])], [rand(3, 2), i64([0])], "do not fit"),
        ("GatherND", [rand(3), i64([0])], [rand(3), i64([0, 0])], "do not fit"),
        ("GatherND", [rand(3), i64([0])], [rand(3), i64(0)], "out of range"),
        ("GatherND", [rand(3, 1), i64([0, 0])], [rand(3, 0), i64([0, 0])], "outside"),
        ("ScatterND", [rand(3, 2), i64([[0]]), rand(1, 2)], [rand(3, 2), i64([[0]]), rand(1, 1)], "updates"),
        ("ScatterElements", [rand(3), i64([0]), rand(1)], [rand(3), i64([0]), rand(2)], "updates"),
    ],
)
def test_shapes_that_do_not_fit(device, op, good, bad, message):
    check_rejects(device, op, good, bad, message)
