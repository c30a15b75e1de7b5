import numpy as np
import pytest

from support.element_types import check_floats, some
from support.harness import check, check_op, check_rejects, f32, i64, parse, rand

REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceMean": np.mean,
    "ReduceL1": lambda x, axes: abs(x).sum(axes),
    "ReduceL2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceLogSum": lambda x, axes: np.log(x.sum(axes)),
    "ReduceLogSumExp": lambda x, axes: np.log(np.exp(x).sum(axes)),
}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_element_types(device, op):
    inputs = [rand(2, 3, 4) + 1, i64([-1, 0])]
    check_floats(device, op, inputs, lambda x, axes: REDUCTIONS[op](x, tuple(axes)), keepdims=0, opset=28)
    for dtype in (np.int32, np.int64):
        x = rand(6, 4, dtype=dtype)
        check_op(device, op, [abs(x) + 1 if op == "ReduceLogSum" else x, i64([1])], opset=18)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_axes(device, op):
    x = rand(2, 3, 1, 4) + 1
    for axes in ([], [2], [1, -3]):
        check_op(device, op, [x, i64(axes)])
    check_op(device, op, [x, i64([])], noop_with_empty_axes=1)
    check_op(device, op, [x], keepdims=0)
    check_op(device, op, [x], axes=[0, 3], opset=7)
    check_rejects(device, op, [x, i64([3])], [x, i64([4])], "out of range")


@pytest.mark.parametrize("op", REDUCTIONS)
def test_scalars_and_empties(device, op):
    for inputs in ([f32(2)], [f32(2), i64([0])], [rand(2, 0, 3), i64([1])], [rand(2, 0, 3), i64([2])]):
        check_op(device, op, inputs)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_infinities_and_nan(device, op):
    x = f32([[np.inf, 1], [-np.inf, -np.inf], [np.inf, -np.inf], [1, np.nan], [np.nan, 1]])
    with np.errstate(all="ignore"):
        check_op(device, op, [x, i64([1])], want=[REDUCTIONS[op](x, 1)], keepdims=0)


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_wide_integers_are_exact(device, op, dtype):
    x = some(5, 7, dtype=dtype)
    check_op(device, op, [x, i64([1])], want=[REDUCTIONS[op](x, 1).astype(dtype)], keepdims=0)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8])
def test_extremes_of_small_types(device, op, dtype):
    check_op(device, op, [some(9, 2, dtype=dtype), i64([1])])


def test_long_and_large_sums(device):
    check_op(device, "ReduceMean", [np.full(1 << 20, 0.1, np.float32)], want=[f32([0.1])], tolerance=1e-7)
    check_op(device, "ReduceSum", [np.ones(10000, np.float16)], want=[np.float16([10000])])
    check_op(device, "ReduceMean", [np.full(3, 2**31 - 1, np.int32)])
    check_op(device, "ReduceLogSumExp", [f32([[1000, 999], [-1000, -999]]), i64([1])])
    for op in ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        check_op(device, op, [np.full(100, 3000, np.float16)])
    check_op(
        device, "CumSum", [np.ones(5000, np.float16), i64(0)], want=[np.arange(1, 5001).astype(np.float16)]
    )


@pytest.mark.parametrize(
    "view",
    [
        "Transpose<perm = [2, 0, 1]>(x)",
        "Slice(x, starts, ends, axes, steps)",
        "Expand(column, dims)",
        "Expand(half, dims)",
    ],
)
def test_strided_operands(device, view):
    uses = [
        *(f"{op}<keepdims = 0>(view, {axes})" for op in REDUCTIONS for axes in ("one", "axes")),
        "ReduceSum(view)",
        "CumSum(view, one)",
        "LogSoftmax<axis = 0>(view)",
        "Hardmax<axis = 1>(view)",
        "Mish(view)",
        "Identity(largest)",
        "Identity(smallest)",
        "Cast<to = 1>(last)",
        "Cast<to = 1>(float8)",
    ]
    model = parse(
        f"""g (float[2, 3, 4] x, float[3, 1] column, float half) => (float[] y) {{
            view = {view}
            y = Neg(view)
            largest, i = TopK<axis = 1>(view, one)
            smallest, j = TopK<largest = 0>(view, one)
            last = ArgMax<axis = 1, select_last_index = 1>(view)
            float8 = Cast<to = 17>(view)
            {" ".join(f"y{index} = {use}" for index, use in enumerate(uses))}
        }}""",
        one=i64([1]),
        starts=i64([-1, -1]),
        ends=i64([-9, -9]),
        axes=i64([0, 2]),
        steps=i64([-1, -1]),
        dims=i64([2, 3, 4]),
    )
    for index in range(len(uses)):
        model.graph.output.add(name=f"y{index}")
    check(model, device, {"x": abs(rand(2, 3, 4)), "column": abs(rand(3, 1)), "half": f32(0.5)})


@pytest.mark.parametrize(("op", "formula"), [("CumSum", np.cumsum), ("CumProd", np.cumprod)])
def test_running_totals(device, op, formula):
    check_floats(device, op, [rand(3, 4), i64(-2)], formula, opset=26)
    for dtype in (np.int32, np.uint32, np.int64, np.uint64):
        x = some(3, 4, dtype=dtype)
        check_op(device, op, [x, np.int32(1)], want=[formula(x, 1, dtype)], opset=26)
    for reverse, exclusive in [(0, 1), (1, 0), (1, 1)]:
        for x in (rand(2, 3, 4), rand(2, 1), rand(2, 0)):
            check_op(device, op, [x, i64([1])], reverse=reverse, exclusive=exclusive, opset=26)
    check_rejects(device, op, [rand(3), i64(0)], [rand(3), i64(1)], "out of range", opset=26)
