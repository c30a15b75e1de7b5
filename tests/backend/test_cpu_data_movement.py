"""Our Linux CPU kernels that move, pick and order elements, at odd sizes and strides."""

import sys

import numpy as np
import pytest

from support.harness import i64, rand
from support.views import LAYOUTS, check_kernel, with_special

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the CPU has MLX's own kernels"),
    pytest.mark.parametrize("layout", LAYOUTS),
]


def indices(dim, *shape, dtype=np.int64):
    return np.random.default_rng(dim).integers(-dim, dim, shape, dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_copies(dtype, layout):
    body = """
        t = Transpose<perm = [2, 0, 3, 1]>(x)
        flat = Flatten<axis = 2>(t)
        rows = Concat<axis = 1>(x, other, x)
        columns = Concat<axis = 3>(narrow, x)
        padded = Pad(x, pads, value)
        mirrored = Pad<mode = "reflect">(x, pads)"""
    x = rand(2, 35, 19, 53, dtype=dtype)
    operands = {"other": x[:, :3] + 1, "narrow": x[..., :1], "pads": i64([0, 1, 2, 1, 1, 0, 3, 2])}
    outputs = "t, flat, rows, columns, padded, mirrored"
    check_kernel(body, layout, outputs=outputs, tolerance=0, x=x, value=dtype(7), **operands)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_gathers(dtype, layout):
    x = with_special(5, 67, 131)
    for axis, dim in enumerate(x.shape):
        check_kernel(f"y = Gather<axis = {axis}>(x, at)", layout, x=x, at=indices(dim, 2, dim, dtype=dtype))
        check_kernel(
            f"y = GatherElements<axis = {axis}>(x, at)", layout, x=x, at=indices(dim, 5, 61, 131, dtype=dtype)
        )


def test_gathers_by_tuples_and_lengths(layout):
    x = with_special(5, 67, 131)
    check_kernel("y = GatherND(x, at)", layout, x=x, at=indices(5, 9, 2503, 3))
    check_kernel("y = GatherND<batch_dims = 1>(x, at)", layout, x=x, at=indices(67, 5, 71, 1))
    check_kernel("y = ReverseSequence(x, lengths)", layout, x=x, lengths=np.arange(67) % 5 + 1)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction, layout):
    x = rand(5, 67, 31)
    updates = with_special(*x.shape, values=[np.inf])
    # The updates are computed and shaped like the data, so either could lend the result its buffer.
    for data in ("Identity", "Neg"):
        call = f'ScatterElements<axis = 1, reduction = "{reduction}">'
        body = f"d = {data}(x) u = Neg(updates) y = {call}(d, at, u)"
        check_kernel(body, layout, x=x, at=indices(67, *x.shape), updates=updates)
    rows = {"at": indices(5, 43, 2), "updates": rand(43, 31)}
    check_kernel(f'y = ScatterND<reduction = "{reduction}">(x, at, updates)', layout, x=x, **rows)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k(largest, layout):
    ties = np.round(with_special(3, 5003, 2, values=[np.inf, -np.inf, -0.0]) * 3)
    body = f"y, at = TopK<axis = 1, largest = {largest}>(x, k)"
    for count in (1, 7, 1001, 5003):
        check_kernel(body, layout, outputs="y, at", x=ties, k=i64([count]))
    check_kernel(body, layout, outputs="y, at", x=rand(3, 301, dtype=np.int32), k=i64([40]))
    check_kernel(body, layout, outputs="y, at", stock=True, x=with_special(2, 5003), k=i64([9]))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_places_of_extremes(op, layout):
    body = " ".join(f"y{axis} = {op}<axis = {axis}>(x)" for axis in range(3))
    outputs = "y0, y1, y2"
    check_kernel(
        body, layout, outputs=outputs, x=np.round(with_special(5, 67, 131, values=[np.inf, -np.inf]))
    )
    check_kernel(body, layout, outputs=outputs, stock=True, x=with_special(5, 7, 37))
