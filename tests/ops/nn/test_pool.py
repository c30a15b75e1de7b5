"""Sliding and global pools, and MaxUnpool."""

import numpy as np
import pytest

from support.harness import check_op, check_rejects, cpu_session, f32, i64, in_float32, node_model, rand

AUTO_PADS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
SLIDING = ["MaxPool", "AveragePool", "LpPool"]
GLOBAL = ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"]


@pytest.mark.parametrize("op", SLIDING)
@pytest.mark.parametrize("seed", range(30))
def test_geometries(device, op, seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    auto_pad = AUTO_PADS[seed % 5]
    kernel = rng.integers(1, 5, rank)
    dilations = rng.integers(1, 4, rank) ** (seed % 2)
    node = {
        "kernel_shape": kernel.tolist(),
        "strides": np.minimum(rng.integers(1, 4, rank), kernel).tolist(),
        "dilations": dilations.tolist(),
        "auto_pad": auto_pad,
        "ceil_mode": int(rng.integers(2)),
    }
    if auto_pad == "NOTSET":
        node["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
    node |= {
        "MaxPool": {"outputs": 2, "storage_order": int(rng.integers(2))},
        "AveragePool": {"count_include_pad": int(rng.integers(2))},
        "LpPool": {"p": int(rng.integers(1, 4))},
    }[op]
    spatial = (kernel - 1) * dilations + rng.integers(1, 7, rank)
    check_op(device, op, [rand(2, 3, *spatial.tolist())], opset=22, **node)


@pytest.mark.parametrize("op", SLIDING)
@pytest.mark.parametrize("opset", [7, 10, 11, 18])
def test_older_opsets(device, op, opset):
    check_op(
        device, op, [rand(1, 2, 6, 7)], opset=opset, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 2, 1]
    )


@pytest.mark.parametrize("op", SLIDING)
@pytest.mark.parametrize("length", range(4, 12))
def test_dilated_windows_that_interleave(device, op, length):
    check_op(device, op, [rand(2, 4, length)], kernel_shape=[2], dilations=[3])


@pytest.mark.parametrize("op", SLIDING)
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize("shape", [(1, 2, 4), (1, 2, 3), (0, 2, 6)])
def test_windows_larger_than_the_input_and_empty_batches(device, op, ceil_mode, shape):
    check_op(device, op, [rand(*shape)], kernel_shape=[5], strides=[2], ceil_mode=ceil_mode)


@pytest.mark.parametrize(("op", "want"), [("MaxPool", 4), ("AveragePool", 3.5), ("LpPool", 5)])
def test_an_absurdly_wide_window_takes_no_memory(device, op, want):
    node = {"kernel_shape": [2**30] * 2, "strides": [2**30] * 2, "ceil_mode": 1}
    check_op(device, op, [f32([[[[3, 4]]]])], want=[f32([[[[want]]]])], **node)


@pytest.mark.parametrize("op", SLIDING)
def test_auto_pad_never_trims(device, op):
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 12)
    check_op(device, op, [x], want=[x[..., ::4]], kernel_shape=[1], strides=[4], auto_pad="SAME_UPPER")


@pytest.mark.parametrize("op", SLIDING)
@pytest.mark.parametrize("bad", [rand(1, 1, 1), rand(1, 1, 6, 6), rand(6)])
def test_bad_shapes(device, op, bad):
    check_rejects(device, op, [rand(1, 1, 6)], [bad], "does not fit", kernel_shape=[5])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16, np.float64])
def test_max_pool_types_and_ties(device, dtype):
    x = (rand(2, 2, 5, 5, dtype=np.int8) // 4).astype(dtype)
    check_op(device, "MaxPool", [x], outputs=2, kernel_shape=[3, 2], pads=[1, 1, 1, 0])


@pytest.mark.parametrize("op", GLOBAL)
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 3, 4, 5), (2, 1, 2, 3, 4), (1, 2, 1, 1), (0, 2, 3, 3)])
def test_global(device, op, shape):
    check_op(device, op, [rand(*shape)], **({"p": len(shape) - 2} if "Lp" in op else {}))


@pytest.mark.parametrize("op", SLIDING + GLOBAL)
def test_float16_sums_do_not_overflow(device, op):
    x = (500 + 100 * rand(1, 2, 70, 70)).astype(np.float16)
    node = {"kernel_shape": [20, 20], "strides": [25, 25], "pads": [3, 0, 0, 0]} if op in SLIDING else {}
    check_op(device, op, [x], want=in_float32(op, [x], **node), **node)


def test_float64_average(device):
    x = rand(1, 2, 4, dtype=np.float64)
    want = np.stack([x[..., :2].mean(-1), x[..., 1:].mean(-1)], -1)
    check_op(device, "AveragePool", [x], want=[want], kernel_shape=[3], strides=[2], pads=[1, 0])


@pytest.mark.parametrize("shape", [(2, 3, 7), (1, 2, 5, 7), (1, 2, 3, 4, 5)])
@pytest.mark.parametrize("sized", [False, True])
def test_max_unpool_undoes_max_pool(device, shape, sized):
    node = {"kernel_shape": [3] * (len(shape) - 2), "strides": [2] * (len(shape) - 2)}
    x = rand(*shape[:2], *(dim if sized else dim | 1 for dim in shape[2:]))
    model, feed = node_model("MaxPool", [x], outputs=2, **node)
    pooled = cpu_session(model).run(None, feed)
    check_op(device, "MaxUnpool", [*pooled, *[i64(x.shape)] * sized], **node)


@pytest.mark.parametrize(("indices", "message"), [([0, 4], "outside"), ([-1, 2], "outside"), ([0], "shape")])
def test_max_unpool_bad_indices(device, indices, message):
    x = f32([[[1, 2]]])
    node = {"kernel_shape": [2], "strides": [2]}
    check_rejects(device, "MaxUnpool", [x, i64([[[1, 2]]])], [x, i64([[indices]])], message, **node)
