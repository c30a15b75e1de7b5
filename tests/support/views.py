"""Feeds a graph its operands as views of other layouts, for the tests of our own CPU kernels."""

import tempfile
from pathlib import Path

import numpy as np
from onnx import helper

from support.harness import UNOPTIMIZED, assert_close, cpu_session, detours_in, i64, mlx_session, parse, rand

LAYOUTS = ["dense", "transposed", "channels last", "reversed", "gapped", "broadcast"]
BOUNDS = {"last": -1, "zero": 0, "one": 1, "two": 2, "lowest": -(2**62), "highest": 2**62}


def _view(name, array, layout):
    """Nodes that make `name` a view in `layout`, and the input that they start from."""
    if array.ndim < 2 or layout == "dense":
        return f"{name} = Identity({name}_in)", array
    if layout == "transposed":
        return f"{name} = Transpose({name}_in)", array.T
    if layout == "channels last":
        order = [0, array.ndim - 1, *range(1, array.ndim - 1)]
        return f"{name} = Transpose<perm = {order}>({name}_in)", np.moveaxis(array, 1, -1)
    if layout == "reversed":
        return f"{name} = Slice({name}_in, last, lowest, last, last)", array[..., ::-1]
    if layout == "gapped":
        return f"{name} = Slice({name}_in, zero, highest, last, two)", array.repeat(2, -1)
    shape = f"{name}_ = Constant<value_ints = {list(array.shape)}>()"
    return f"{shape} {name} = Expand({name}_in, {name}_)", array[:1]


def check_kernel(body, layout="dense", *, outputs="y", tolerance=None, stock=False, **operands):
    """Checks that `body` takes a kernel of ours, and gives the CPU provider's answer.

    With `stock` the witness is MLX's own kernel, for what the CPU provider does with NaN differently.
    """
    views = {name: _view(name, np.asarray(array), layout) for name, array in operands.items()}
    feed = {f"{name}_in": array.copy() for name, (_, array) in views.items()}
    nodes = "\n".join([*(node for node, _ in views.values()), body])
    model = parse(
        f"g () => ({outputs}) {{ {nodes} }}", 24, **{name: i64([at]) for name, at in BOUNDS.items()}
    )
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    )
    witness = mlx_session(model, "cpu_as_gpu", UNOPTIMIZED) if stock else cpu_session(model, UNOPTIMIZED)
    want = witness.run(None, feed)
    kept = {name: array.copy() for name, array in feed.items()}
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        got = mlx_session(model, "cpu", UNOPTIMIZED, trace=str(trace)).run(None, feed)
        assert "scalar_kernels" in detours_in(trace)
    assert_close(got, want, tolerance)
    np.testing.assert_equal(feed, kept)


def with_special(*shape, values=(np.nan, np.inf, -np.inf, 0.0, -0.0)):
    x = rand(*shape)
    x.flat[np.random.default_rng(0).choice(x.size, 3 * len(values), replace=False)] = np.tile(values, 3)
    return x
