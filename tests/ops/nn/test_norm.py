"""Normalization layers."""

import numpy as np
import pytest

from support.harness import check, check_op, check_rejects, f32, in_float32, parse, rand

SHAPES = [(2, 6, 5), (1, 6, 3, 4), (2, 6, 2, 3, 2), (0, 6, 3, 3)]


def statistics(*shape, dtype=np.float32):
    gain, bias, mean, spread = (rand(*shape, dtype=dtype, seed=seed) for seed in range(4))
    return [gain, bias, mean, spread**2]


def group_norm(x, gain, bias, groups, epsilon=1e-5):
    rows = x.astype(np.float64).reshape(len(x), groups, np.prod(x.shape[1:]) // groups)
    y = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + np.float32(epsilon))
    return (y.reshape(x.shape).T.swapaxes(-1, -2) * gain + bias).swapaxes(-1, -2).T.astype(x.dtype)


@pytest.mark.parametrize("opset", [7, 9, 14, 15])
@pytest.mark.parametrize("shape", [*SHAPES, (3, 6)])
def test_batch_normalization(device, opset, shape):
    check_op(device, "BatchNormalization", [rand(*shape), *statistics(6)], opset=opset, epsilon=0.01)


def test_batch_normalization_forms(device):
    check_op(device, "BatchNormalization", [rand(5), *statistics(1)])
    check_op(device, "BatchNormalization", [rand(2, 3, 4), *statistics(3, 4)], opset=7, spatial=0)
    check_op(
        device, "BatchNormalization", [rand(2, 3, 4, dtype=np.float64), *statistics(3, dtype=np.float64)]
    )
    mixed = [rand(2, 3, 4, dtype=np.float16), *statistics(3)]
    check_op(device, "BatchNormalization", mixed, want=in_float32("BatchNormalization", mixed))


@pytest.mark.parametrize(
    "node", [{"opset": 9, "outputs": 5}, {"opset": 15, "outputs": 3, "training_mode": 1}]
)
def test_batch_normalization_in_training(device, node):
    check_op(device, "BatchNormalization", [rand(3, 2, 4) + 2, *statistics(2)], momentum=0.7, **node)


@pytest.mark.parametrize("shape", [*SHAPES, (2, 6, 1)])
@pytest.mark.parametrize("opset", [7, 22])
def test_instance_normalization(device, shape, opset):
    check_op(device, "InstanceNormalization", [rand(*shape), *statistics(6)[:2]], opset=opset, epsilon=0.1)


@pytest.mark.parametrize("shape", [*SHAPES, (3, 6)])
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_group_normalization(device, shape, groups, dtype):
    inputs = [rand(*shape, dtype=dtype), *statistics(6, dtype=dtype)[:2]]
    check_op(device, "GroupNormalization", inputs, want=[group_norm(*inputs, groups)], num_groups=groups)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("skip", [None, (2, 6, 3, 4), (2, 6, 1, 1), (2, 6)])
def test_contrib_group_norms(device, channels_last, activation, skip):
    def laid_out(x):
        return np.moveaxis(x, 1, -1).copy() if channels_last else x

    x = rand(2, 6, 3, 4, dtype=np.float16)
    (gain, bias, skip_bias, _) = statistics(6)
    op = "GroupNorm"
    inputs = [laid_out(x), gain, bias]
    total = x
    if skip:
        added = rand(*skip, dtype=np.float16, seed=1)
        skip_bias = skip_bias.astype(np.float16)
        op = "SkipGroupNorm"
        inputs = [*inputs, laid_out(added), skip_bias]
        total = x + added.reshape((*skip, 1, 1)[:4]) + skip_bias[:, None, None]
    y = group_norm(total, gain, bias, 3)
    want = [laid_out(y / (1 + np.exp(-y)) if activation else y), laid_out(total)][: 1 + bool(skip)]
    node = {"groups": 3, "activation": activation, "channels_last": channels_last, "outputs": len(want)}
    check_op(device, op, inputs, want=want, domain="com.microsoft", **node)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_layer_normalization(device, axis, dtype, has_bias):
    x = rand(2, 3, 5, dtype=dtype)
    gain, bias = statistics(*x.shape[axis:], dtype=dtype)[:2]
    check_op(device, "LayerNormalization", [x, gain, bias][: 2 + has_bias], axis=axis, epsilon=0.125)


def test_layer_normalization_forms(device):
    check_op(device, "LayerNormalization", [rand(2, 3, 4), rand(3, 4), rand(3, 4)], axis=1, outputs=3)
    check_op(device, "LayerNormalization", [rand(2, 3, 4), rand(2, 1, 4), rand(2, 1, 4, seed=1)])
    check_op(device, "LayerNormalization", [rand(0, 4), rand(4)])


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lp_normalization(device, p, axis, dtype):
    x = rand(3, 4, 5, dtype=dtype)
    x[0] = x[:, 0] = 0
    check_op(device, "LpNormalization", [x], p=p, axis=axis)


@pytest.mark.parametrize("node", [{"opset": 9}, {"opset": 13}, {"axes": [1]}, {"axes": [-1, 0]}])
def test_mean_variance_normalization(device, node):
    check_op(device, "MeanVarianceNormalization", [rand(3, 4, 5, 2) + 3], **node)


@pytest.mark.parametrize("size", [1, 3, 5, 15])
def test_lrn(device, size):
    check_op(device, "LRN", [3 * rand(2, 6, 3, 2)], size=size, alpha=0.2, beta=0.6, bias=1.5)


def test_lrn_with_an_even_size_reaches_further_up(device):
    x = f32([[[1], [2], [3]]])
    check_op(device, "LRN", [x], want=[x / f32([[6], [14], [10]])], size=2, alpha=2.0, beta=1.0)


@pytest.mark.parametrize(
    ("op", "weights", "node"),
    [
        ("LayerNormalization", 2, {}),
        ("InstanceNormalization", 2, {}),
        ("GroupNormalization", 2, {"num_groups": 2}),
        ("BatchNormalization", 4, {}),
        ("LpNormalization", 0, {}),
        ("MeanVarianceNormalization", 0, {}),
        ("LRN", 0, {"size": 3}),
    ],
)
def test_float16_outliers(device, op, weights, node):
    x = 40 * rand(1, 4, 1200, 4) + 100
    x[0, 1, 2, 3] = 900
    x[0, 2, 1, 0] = -6000
    inputs = [a.astype(np.float16) for a in (x, *statistics(4)[:weights])]
    check_op(device, op, inputs, want=in_float32(op, inputs, **node), **node)


def test_a_large_mean_does_not_swamp_the_variance(device):
    inputs = [rand(1, 2, 5000) + 1000, *statistics(2)[:2]]
    check_op(device, "InstanceNormalization", inputs, want=[group_norm(*inputs, 2)], tolerance=1e-3)


@pytest.mark.parametrize(
    "norm",
    [
        "InstanceNormalization(a, gain, bias)",
        "GroupNormalization<num_groups = 2>(a, gain, bias)",
        "LRN<size = 3>(a)",
        "LpNormalization<axis = 1>(a)",
    ],
)
def test_norms_of_channels_last_values(device, norm):
    text = f"g (float[2, 3, 5, 6] x) => (float[2, 4, 4, 5] y) {{ a = Conv(x, w) y = {norm} }}"
    check(
        parse(text, w=rand(4, 3, 2, 2), gain=rand(4), bias=rand(4, seed=1)), device, {"x": rand(2, 3, 5, 6)}
    )


@pytest.mark.parametrize(
    ("op", "weights", "bad", "message", "node"),
    [
        ("BatchNormalization", 4, rand(2, 1, 4), "each channel", {}),
        ("BatchNormalization", 4, rand(), "do not fit", {}),
        ("InstanceNormalization", 2, rand(2, 1, 4), "each channel", {}),
        ("InstanceNormalization", 2, rand(4), "rank 1", {}),
        ("GroupNormalization", 2, rand(2, 3, 4), "2 groups", {"num_groups": 2}),
        ("LayerNormalization", 2, rand(2, 4, 1), "broadcast", {}),
        ("LayerNormalization", 2, rand(), "axis", {}),
    ],
)
def test_bad_shapes(device, op, weights, bad, message, node):
    rest = statistics(4)[:weights]
    check_rejects(device, op, [rand(2, 4, 4), *rest], [bad, *rest], message, **node)
