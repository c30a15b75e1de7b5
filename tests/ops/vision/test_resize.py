import numpy as np
import pytest

from support.harness import (
    assert_close,
    check_op,
    check_rejects,
    cpu_session,
    f32,
    i64,
    mlx_session,
    node_model,
    rand,
)

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
FILTERS = [
    *({"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "cubic", "antialias": 1},
]
ROUNDS = 5


@pytest.mark.parametrize("attributes", FILTERS, ids=str)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_random_scales_and_sizes(device, transform, attributes):
    rng = np.random.default_rng(7)
    attributes = {**attributes, "coordinate_transformation_mode": transform, "extrapolation_value": 9.0}
    for target in ([f32([])], [None, i64([])]):
        model, _ = node_model("Resize", [f32([]), f32([]), *target], **attributes)
        session = mlx_session(model, device)
        reference = cpu_session(model)
        for _ in range(ROUNDS):
            x = rand(2, 3, *map(int, rng.integers(1, 14, 2)))
            roi = f32([0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2)])
            scales = f32([1, 1, *rng.choice([0.3, 0.5, 0.75, 1, 1.1, 1.5, 2, 3], 2)])
            given = {"in2": scales} if len(target) == 1 else {"in3": i64([2, 3, *rng.integers(1, 20, 2)])}
            feed = {"in0": x, "in1": roi, **given}
            assert_close(session.run(None, feed), reference.run(None, feed))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((5, 4), [0.6, 2.5]),
        ((2, 3, 7), [1, 1, 1.7]),
        ((2, 5, 4, 9), [1, 1.5, 0.5, 1]),
        ((1, 2, 3, 4, 5), [1, 1, 2, 0.6, 1.3]),
        ((0, 2, 3, 3), [1, 1, 2, 2]),
        ((1, 1, 3, 3), [1, 1, 0.1, 2]),
    ],
)
def test_ranks_and_layouts(device, mode, shape, scales):
    check_op(device, "Resize", [rand(*shape), None, f32(scales)], mode=mode)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(device, mode):
    x = rand(1, 2, 5, 4)
    check_op(device, "Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    check_op(device, "Upsample", [x, f32([1, 1, 2.5, 3])], opset=9, mode=mode)
    check_op(device, "Resize", [x, f32([1, 1, 0.6, 1.7])], opset=10, mode=mode)
    half = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    check_op(device, "Resize", [x, f32([]), f32([]), i64([1, 2, 3, 7])], opset=11, mode=mode, **half)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(device, policy):
    inputs = [rand(1, 2, 5, 8), None, None, i64([5, 9])]
    check_op(device, "Resize", inputs, mode="linear", axes=[3, 2], keep_aspect_ratio_policy=policy)


def test_crop_follows_the_order_of_axes(device):
    inputs = [rand(1, 2, 5, 8), f32([0.1, 0.4, 0.9, 1.3]), None, i64([5, 9])]
    check_op(device, "Resize", inputs, axes=[-1, 2], coordinate_transformation_mode="tf_crop_and_resize")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize("attributes", [{}, {"mode": "linear"}], ids=str)
@pytest.mark.parametrize("scales", [[1, 1, 1.7, 0.6], [1, 2, 2, 1], [1, 1.3, 0.7, 1]])
def test_integers(device, dtype, attributes, scales):
    check_op(device, "Resize", [rand(1, 6, 7, 9, dtype=dtype) * dtype(13), None, f32(scales)], **attributes)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_bytes_round_and_saturate(device, mode):
    x = rand(1, 2, 20, 17, dtype=np.bool_) * np.uint8(255)
    model, feed = node_model("Resize", [x, None, f32([1, 1, 1.7, 0.6])], mode=mode, antialias=1)
    (got,) = mlx_session(model, device).run(None, feed)
    (want,) = cpu_session(model).run(None, feed)
    # The CPU provider's fixed-point weights break a few ties the other way.
    assert got.dtype == np.uint8 and abs(got.astype(int) - want).max() <= 1 and (got == want).mean() > 0.9


def test_types_without_a_cpu_kernel(device):
    x = rand(1, 2, 3, 3)
    scales = f32([1, 1, 2, 2])
    for big in (x.astype(np.float64), x > 0, (x * 2**50).astype(np.int64)):
        check_op(device, "Resize", [big, None, scales], want=[big.repeat(2, 2).repeat(2, 3)])
    check_op(device, "Resize", [x.astype(np.float16), None, scales], mode="cubic")


def test_an_infinity_spreads_no_further_than_the_filter(device):
    x = rand(1, 1, 4, 12)
    x[0, 0, 1, 5] = -np.inf
    check_op(device, "Resize", [x, None, f32([1, 1, 2, 2])], mode="linear")


@pytest.mark.parametrize(
    ("scales", "sizes", "message"),
    [
        ([1, 0], [], "positive"),
        ([1, np.nan], [], "finite"),
        ([2], [], "do not fit"),
        ([], [], "do not fit"),
        ([1, 1], [2, 2], "both"),
        ([], [2, -1], "cannot resize"),
        ([1, 1e30], [], "too many|limit"),
        ([], [2**24, 2**24], "too many elements"),
    ],
)
def test_bad_input(device, scales, sizes, message):
    good = [rand(2, 2), None, f32([]), i64([3, 3])]
    bad = [rand(2, 2), None, f32(scales), i64(sizes)]
    check_rejects(device, "Resize", good, bad, f"({message})", mode="linear")


def test_a_size_is_the_float32_product_of_a_scale(device):
    check_op(device, "Resize", [rand(10, 80), None, f32([0.9, 0.7])])
