"""Convolutions of every kind, and Col2Im."""

import numpy as np
import pytest

from support.harness import (
    check,
    check_op,
    check_rejects,
    counting,
    f32,
    i64,
    in_float32,
    mlx_session,
    node_model,
    open_session,
    parse,
    rand,
)

AUTO_PADS = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def geometry(seed):
    """An input's shape, a kernel that fits it, and attributes."""
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    auto_pad = AUTO_PADS[seed // 3 % 4]
    kernel = rng.integers(1, 5, rank)
    dilations = rng.integers(1, 4, rank) ** (seed % 2)
    strides = np.minimum(rng.integers(1, 4, rank), kernel + 1)
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        attributes["pads"] = rng.integers(0, 3, 2 * rank).tolist()
    spatial = (kernel - 1) * dilations + rng.integers(1, 6, rank)
    groups, inputs, outputs = rng.integers(1, 4, 3).tolist()
    x = rand([2, 1, 2, 1, 0][seed % 5], groups * inputs, *spatial.tolist())
    return x, kernel.tolist(), inputs, outputs, {"group": groups, **attributes}


@pytest.mark.parametrize("seed", range(36))
def test_conv_geometries(device, seed):
    x, kernel, inputs, outputs, node = geometry(seed)
    operands = [x, rand(node["group"] * outputs, inputs, *kernel) / 4, rand(node["group"] * outputs)]
    explicit = dict(node)
    if node["auto_pad"].startswith("SAME"):
        # The CPU provider refuses these with dilations, so it gets the padding spelled out.
        strides = np.array(node["strides"])
        dims = np.array(x.shape[2:])
        extents = (np.array(kernel) - 1) * node["dilations"] + 1
        total = np.maximum((dims - 1) // strides * strides + extents - dims, 0)
        before = (total + (node["auto_pad"] == "SAME_LOWER")) // 2
        explicit |= {"auto_pad": "NOTSET", "pads": [*before.tolist(), *(total - before).tolist()]}
    want = in_float32("Conv", operands, **explicit)
    check_op(device, "Conv", operands, want=want, opset=[7, 11, 22][seed // 12], **node)


@pytest.mark.parametrize("seed", range(36))
def test_conv_transpose_geometries(device, seed):
    x, kernel, _, outputs, node = geometry(seed)
    x = rand(*x.shape[:2], *(min(dim, 3) + 4 for dim in x.shape[2:]))
    strides = np.array(node["strides"])
    if seed % 4 < 2:
        node["output_padding"] = (seed // 4 % strides).tolist()
    if seed % 7 < 2:
        whole = (np.array(x.shape[2:]) - 1) * strides + (np.array(kernel) - 1) * node["dilations"] + 1
        node["output_shape"] = (whole - seed % 4).tolist()
    operands = [x, rand(x.shape[1], outputs, *kernel) / 4, rand(node["group"] * outputs)]
    check_op(device, "ConvTranspose", operands, opset=[7, 11, 22][seed // 12], **node)


def test_conv_transpose_extends_to_a_larger_output_shape(device):
    check_op(
        device, "ConvTranspose", [rand(1, 2, 3, 3), rand(2, 3, 3, 3)], strides=[3, 2], output_shape=[10, 8]
    )


def test_conv_transpose_shares_weights_between_geometries(device):
    model = parse(
        """g (float[1, 2, 5] x) => (float[1, 3, A] a, float[1, 3, B] b) {
            a = ConvTranspose<strides = [2]>(x, w)
            b = ConvTranspose<strides = [3]>(x, w)
        }""",
        w=rand(2, 3, 4),
    )
    check(model, device, {"x": rand(1, 2, 5)})


def test_upsampling_a_signal_takes_a_convolution_and_its_bias(device):
    inputs = [rand(1, 8, 20), rand(8, 4, 16), rand(4)]
    model, feed = node_model("ConvTranspose", inputs, constant=[1, 2], strides=[8], pads=[4, 4])
    session = check(model, device, feed)
    with counting() as moved:
        session.run(None, feed)
    # One more makes the output channels first.
    assert moved["kernels"] <= 3


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("size", [1, 2])
def test_padding_wider_than_the_output(device, size, dilation):
    node = {"group": 4, "pads": [3 * dilation] * 4, "dilations": [dilation] * 2}
    check_op(device, "Conv", [rand(2, 4, size, size), rand(4, 1, 7, 7)], **node)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_four_spatial_axes_and_float64(device, op):
    x = rand(1, 2, 2, 1, 3, 4, dtype=np.float64)
    weights = rand(2, 2, 1, 1, 1, 1, dtype=np.float64)
    want = np.einsum("nc...,oc->no..." if op == "Conv" else "nc...,co->no...", x, weights.reshape(2, 2))
    check_op(device, op, [x, weights], want=[want])
    check_op(device, op, [f32(x), f32(weights)], want=[f32(want)])


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("groups", [1, 4])
def test_float16(device, op, groups):
    inputs = [rand(1, 4, 6, 5, dtype=np.float16), rand(4, 4 // groups, 3, 3, dtype=np.float16) / 4]
    node = {"group": groups, "strides": [2, 1]}
    check_op(device, op, inputs, want=in_float32(op, inputs, **node), **node)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([rand(1, 3, 5), rand(2, 2, 3), rand(2)], "do not fit"),
        ([rand(1, 2, 5, 5), rand(2, 2, 3), rand(2)], "does not fit"),
        ([rand(1, 2, 5), rand(2, 2), rand(2)], "no window"),
        ([rand(1, 2, 5), rand(2, 2, 0), rand(2)], "not a kernel"),
        ([rand(1, 2, 5), rand(2, 2, 3), rand(1)], "bias"),
    ],
)
def test_bad_shapes(device, op, bad, message):
    check_rejects(device, op, [rand(1, 2, 5), rand(2, 2, 3), rand(2)], bad, message)


def test_nothing_left_to_convolve(device):
    good = [rand(1, 1, 5), rand(1, 1, 3)]
    bad = [rand(1, 1, 2), rand(1, 1, 3)]
    check_rejects(device, "Conv", good, bad, "window of 3 does not fit")
    check_rejects(device, "ConvTranspose", good, bad, "leaves nothing", pads=[2, 2])


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    "node", [{"group": 0}, {"group": 2**62}, {"dilations": [2**31 - 1]}, {"strides": [1, 1]}]
)
def test_absurd_attributes_are_errors(device, op, node):
    model, feed = node_model(op, [rand(1, 2, 5), rand(2, 2, 3)], **node)
    with pytest.raises(Exception, match=r"subject|group"):
        mlx_session(model, device).run(None, feed)


def test_a_network_stays_channels_last(device):
    model = parse(
        """g (float[2, 3, 8, 8] x) => (float[2, 1, 2, 2] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first)
            b = Relu(a)
            c = BatchNormalization(b, gain, bias, mean, variance)
            d = Add(c, a)
            e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
            y = Conv(e, last)
        }""",
        first=rand(4, 3, 3, 3) / 4,
        last=rand(1, 4, 3, 3) / 4,
        gain=rand(4),
        bias=rand(4, seed=1),
        mean=rand(4, seed=2),
        variance=rand(4, seed=3) ** 2 + 1,
    )
    feed = {"x": rand(2, 3, 8, 8)}
    session = check(model, device, feed)
    with counting() as moved:
        session.run(None, feed)
    # One for each node. The CPU does not fuse the normalization's product and sum.
    assert moved["kernels"] <= 6 + (device == "cpu")


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.2]),
        ("HardSigmoid", [0.3, 0.4]),
        ("Clip", [-1.0, 0.5]),
    ],
)
@pytest.mark.parametrize("addend", [None, rand(2, 3, 3, 4)])
def test_fused_conv(device, activation, parameters, addend):
    node = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    check_op(
        device,
        "FusedConv",
        [rand(2, 2, 5, 6), rand(3, 2, 3, 3), rand(3), addend],
        domain="com.microsoft",
        **node,
    )


def test_fused_conv_refuses_an_unknown_activation(device):
    model, _ = node_model("FusedConv", [rand(1, 1, 3, 3)] * 2, domain="com.microsoft", activation="Mish")
    with pytest.raises(Exception, match="GetFusedActivationAttr"):
        open_session(model, device=device)


def test_nhwc_conv(device):
    x = rand(2, 4, 5, 6)
    weights = rand(6, 2, 3, 2)
    bias = rand(6)
    node = {"group": 2, "strides": [2, 1], "pads": [1, 0, 0, 1]}
    x_last, weights_last, want = (
        np.moveaxis(a, 1, -1) for a in (x, weights, *in_float32("Conv", [x, weights, bias], **node))
    )
    check_op(
        device,
        "NhwcConv",
        [x_last.copy(), weights_last.copy(), bias],
        want=[want],
        domain="com.microsoft",
        **node,
    )


@pytest.mark.parametrize(("length", "size"), [(5, 4), (1, 4), (0, 3), (3, 1)])
@pytest.mark.parametrize("activation", ["none", "silu"])
@pytest.mark.parametrize("has_past", [False, True])
def test_causal_conv(device, length, size, activation, has_past):
    x = rand(2, 3, length)
    weights = rand(3, 1, size)
    bias = rand(3)
    past = rand(2, 3, size - 1, seed=1)
    joined = np.concatenate([past * has_past, x], 2)
    y = sum(joined[..., tap : tap + length] * weights[..., tap] for tap in range(size)) + bias[:, None]
    want = [y / (1 + np.exp(-y)) if activation == "silu" else y, joined[..., length:]]
    inputs = [x, weights, bias, past if has_past else None]
    check_op(device, "CausalConvWithState", inputs, want=want, opset=27, outputs=2, activation=activation)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(("groups", "fields", "batch"), [(1, 1, 1), (2, 3, 2), (3, 2, 0)])
def test_deform_conv(device, dtype, groups, fields, batch):
    node = {
        "group": groups,
        "offset_group": fields,
        "strides": [2, 1],
        "dilations": [1, 2],
        "pads": [1, 0, 0, 2],
    }
    offsets = 2 * rand(batch, fields * 12, 2, 6)
    mask = rand(batch, fields * 6, 2, 6)
    inputs = [
        x.astype(dtype)
        for x in (rand(batch, 6, 5, 6), rand(6, 6 // groups, 3, 2) / 4, offsets, rand(6), mask)
    ]
    want = in_float32("DeformConv", inputs, opset=22, **node) if dtype == np.float16 else None
    check_op(device, "DeformConv", inputs, want=want, opset=22, **node)


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_with_whole_offsets_is_a_shifted_conv(device, rank):
    x = rand(1, 2, *[4] * rank)
    weights = rand(3, 2, *[2] * rank)
    want = in_float32("Conv", [x, weights], pads=[1] * rank + [0] * rank)[0][(..., *[slice(3)] * rank)]
    offsets = np.full((1, rank * 2**rank, *[3] * rank), -1, np.float32)
    check_op(device, "DeformConv", [x, weights, offsets], want=[want], opset=19)


def test_deform_conv_bad_offsets(device):
    x = rand(1, 1, 3, 3)
    weights = rand(1, 1, 2, 2)
    check_op(
        device, "DeformConv", [x, weights, rand(1, 8, 2, 2) * 1e30], want=[np.zeros((1, 1, 2, 2), np.float32)]
    )
    check_rejects(
        device, "DeformConv", [x, weights, rand(1, 8, 2, 2)], [x, weights, rand(1, 8, 2, 1)], "offsets"
    )


@pytest.mark.parametrize("seed", [0, 1, 2, 12, 13, 25, 26, 37, 38])
def test_col2im(device, seed):
    image, block, _, _, node = geometry(seed)
    node = {name: node[name] for name in ("strides", "dilations", "pads")}
    padded = image.shape[2:] + np.reshape(node["pads"], (2, -1)).sum(0)
    counts = (padded - (np.array(block) - 1) * node["dilations"] - 1) // node["strides"] + 1
    x = rand(2, 2 * int(np.prod(block)), int(counts.prod()))
    check_op(device, "Col2Im", [x, i64(image.shape[2:]), i64(block)], **node)


def test_col2im_adds_large_integers(device):
    x = i64([[[2**40, 1, 2], [3, 4, 2**41]]])
    check_op(device, "Col2Im", [x, i64([4]), i64([2])], want=[i64([[[2**40, 4, 6, 2**41]]])])


@pytest.mark.parametrize(("image", "block"), [([5], [2]), ([4], [0]), ([2**62], [2]), ([4, 1], [2])])
def test_col2im_bad_shapes(device, image, block):
    x = rand(1, 2, 3)
    check_rejects(device, "Col2Im", [x, i64([4]), i64([2])], [x, i64(image), i64(block)], "(blocks|kernel)")


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 2], "dilations": [65536, 1], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 1], "dilations": [30000, 1]},
        {"strides": [2, 3], "dilations": [5, 4], "pads": [1, 0, 2, 3], "output_padding": [1, 2]},
    ],
)
def test_a_transposed_convolution_skips_the_gaps_of_a_wide_dilation(device, attributes):
    check_op(device, "ConvTranspose", [rand(1, 2, 3, 3), rand(2, 2, 3, 3)], **attributes)


@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weights"])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ([3], {"strides": [2]}),
        ([4], {"strides": [2], "pads": [1, 1]}),
        ([1], {"strides": [3], "output_padding": [2]}),
        ([3], {"strides": [3], "dilations": [2]}),
        ([2], {"strides": [2], "dilations": [5]}),
        ([19], {"strides": [2]}),
        ([3, 3], {"pads": [1, 1, 1, 1]}),
        ([3, 2], {"strides": [2, 3], "group": 2}),
        ([3], {"strides": [2], "group": 32}),
    ],
)
def test_a_transposed_convolution_keeps_an_infinity_to_its_window(device, kernel, attributes, operand):
    inputs = [rand(1, 32, *[9] * len(kernel)), rand(32, 32 // attributes.get("group", 1), *kernel) / 4]
    inputs[operand][(0, 0, *(dim // 2 for dim in inputs[operand].shape[2:]))] = np.inf
    check_op(device, "ConvTranspose", inputs, **attributes)
