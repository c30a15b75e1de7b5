"""Operators whose MLX kernels, on some device, misread the strides of a view."""

import numpy as np
import pytest

from support.harness import check, i64, mlx_session, node_model, parse, rand

VIEWS = {
    "broadcast": ("v = Expand(x, dims)", ()),
    "rows": ("v = Expand(x, dims)", (1, 4)),
    "stepped": ("v = Slice(x, zero, far, last, two)", (2, 1, 8)),
    "reversed": ("v = Slice(x, last, before, last, last)", (2, 1, 4)),
    "transposed": ("v = Transpose<perm = [1, 0, 2]>(x)", (3, 2, 4)),
    "one row": ("v = Slice(x, one, two, zero, one)", (3, 2, 4)),
}
READERS = {
    "pool": "y = MaxPool<kernel_shape = [2]>(v)",
    "sort": "y, at = TopK(v, two)",
    "scan": "y = CumSum(v, zero)",
    "exclusive scan": "y = CumSum<exclusive = 1>(v, zero)",
    "gain": "gain = Reshape(v, last) y = LayerNormalization(gain, gain, gain)",
    "scatter": "bytes = Cast<to = 3>(v) part = Slice(bytes, zero, one) r = Reshape(zero, corner)"
    " put = ScatterND(bytes, r, part) y = Cast<to = 1>(put)",
}
NUMBERS = {"zero": 0, "one": 1, "two": 2, "last": -1, "far": 99, "before": -99}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("reader", READERS)
def test_a_view_reads_like_its_copy(device, reader, view):
    make, shape = VIEWS[view]
    constants = {name: i64([value]) for name, value in NUMBERS.items()}
    graph = f"g (float[] x) => (float[] y) {{ {make} {READERS[reader]} }}"
    check(parse(graph, dims=i64([2, 1, 4]), corner=i64([1, 1]), **constants), device, {"x": rand(*shape)})


@pytest.mark.parametrize("length", [2**23 + 1, 2**25])
def test_a_transform_that_metal_lacks_is_refused(length):
    model, feed = node_model("DFT", [rand(1, 4, 1), np.int64(length)])
    with pytest.raises(Exception, match="past Metal's limit"):
        mlx_session(model, "cpu_as_gpu").run(None, feed)
