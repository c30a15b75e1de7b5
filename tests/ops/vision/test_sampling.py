import numpy as np
import pytest

from support.harness import FLOATS, check_op, check_rejects, f32, i64, rand

PADDINGS = ["zeros", "border", "reflection"]


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("mode", "sides"),
    [
        ("nearest", (4, 5)),
        ("linear", (4, 5)),
        ("linear", (1, 2)),
        ("cubic", (4, 5)),
        ("nearest", (2, 3, 4)),
        ("linear", (2, 3, 4)),
    ],
)
def test_grid_sample(device, mode, sides, padding, corners):
    # Quarters fall on pixels and on ties between them, and the rest reaches far outside.
    grid = rand(2, *[5] * len(sides), len(sides)) * 2
    grid[0] = np.round(grid[0] * 2) / 4
    check_op(
        device,
        "GridSample",
        [rand(2, 3, *sides), grid],
        mode=mode,
        padding_mode=padding,
        align_corners=corners,
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_types(device, dtype):
    x = rand(2, 3, 6, 7, dtype=dtype)
    check_op(device, "GridSample", [x, rand(2, 3, 2, 2, dtype=dtype)], mode="cubic")
    check_op(
        device,
        "AffineGrid",
        [rand(2, 2, 3, dtype=dtype), i64([2, 1, 3, 4])],
        tolerance=1e-6 if dtype == np.float64 else None,
    )
    check_op(device, "RoiAlign", [x, regions(4, 0).astype(dtype), i64([0, 1, 1, 0])], output_height=2)


def test_grid_sample_edge_cases(device):
    check_op(device, "GridSample", [rand(1, 2, 3, 3), rand(1, 0, 2, 2)])
    check_op(device, "GridSample", [rand(0, 2, 3, 3), rand(0, 2, 2, 2)])
    check_op(device, "GridSample", [rand(1, 2, 3, 3), rand(1, 2, 2, 2)], mode="bicubic", opset=16)
    check_op(
        device, "GridSample", [rand(1, 2, 3, 3), rand(1, 2, 2, 2)], domain="com.microsoft", mode="bilinear"
    )
    # Outside is zero even beside an infinity.
    x = np.full((1, 1, 2, 2), np.inf, np.float32)
    grid = f32([[[[5, 0], [1e9, -1e9]]]])
    check_op(device, "GridSample", [x, grid], want=[f32([[[[0, 0]]]])])
    x = i64([[[[2**60 + 1, 3]]]])
    grid = f32([[[[-0.5, 0], [2, 0]]]])
    check_op(device, "GridSample", [x, grid], mode="nearest", want=[i64([[[[2**60 + 1, 0]]]])])


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
def test_coordinates_that_are_not_finite(device, padding, corners):
    grid = f32([[[[np.nan, 0], [np.inf, 0.3], [0.5, -np.inf], [1e30, np.nan]]]])
    check_op(device, "GridSample", [rand(1, 2, 3, 4), grid], padding_mode=padding, align_corners=corners)


def test_a_large_result_is_gathered_in_parts(device):
    inputs = [rand(1, 512, 4, 4), regions(12, 0), np.zeros(12, np.int64)]
    check_op(device, "RoiAlign", inputs, output_height=7, output_width=7, sampling_ratio=4, constant=[])


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [[2, 3, 4, 5], [2, 1, 1, 3], [2, 1, 3, 2, 4]])
def test_affine_grid(device, size, corners):
    check_op(device, "AffineGrid", [rand(2, len(size) - 2, len(size) - 1), i64(size)], align_corners=corners)


def regions(count, least=-9):
    """Of many sizes: some reversed, some without an area and some past the image."""
    start = np.round(rand(count, 2) * 16) / 4 + 3
    return np.concatenate([start, start + np.maximum(np.round(rand(count, 2, seed=1) * 8) / 2 + 4, least)], 1)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 1, 3])
@pytest.mark.parametrize(
    "version", [{"opset": 10}, {}, {"coordinate_transformation_mode": "output_half_pixel"}], ids=str
)
def test_roi_align(device, mode, samples, version):
    # The CPU provider fails on a negative number of samples.
    inputs = [
        rand(2, 3, 8, 9),
        regions(30, -9 if samples or version else 0),
        rand(30, dtype=np.bool_).astype(np.int64),
    ]
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.75, **version}
    check_op(device, "RoiAlign", inputs, mode=mode, sampling_ratio=samples, **attributes)


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_max_roi_pool(device, scale):
    rois = np.concatenate([rand(30, 1, dtype=np.bool_), regions(30)], 1)
    check_op(device, "MaxRoiPool", [rand(2, 3, 8, 9), rois], pooled_shape=[2, 3], spatial_scale=scale)


def test_no_regions(device):
    x = rand(1, 3, 4, 4)
    want = [rand(0, 3, 1, 1)]
    check_op(device, "MaxRoiPool", [x, rand(0, 5)], pooled_shape=[1, 1], want=want)
    for samples in (0, 2):
        check_op(device, "RoiAlign", [x, rand(0, 4), i64([])], sampling_ratio=samples, want=want)


def test_bad_input(device):
    x = rand(1, 2, 4, 4)
    box = f32([[0, 0, 2, 2]])
    check_rejects(device, "GridSample", [x, rand(1, 2, 2, 2)], [x, rand(2, 2, 2, 2)], "does not fit")
    check_rejects(device, "GridSample", [x, rand(1, 2, 2, 2)], [x, rand(1, 2, 2, 3)], "does not fit")
    theta = rand(1, 2, 3)
    check_rejects(device, "AffineGrid", [theta, i64([1, 1, 2, 2])], [theta, i64([1, 1, -2, 2])], "do not fit")
    check_rejects(device, "RoiAlign", [x, box, i64([0])], [x, box, i64([1])], "image index")
    check_rejects(device, "RoiAlign", [x, box, i64([0])], [x, box, i64([0, 0])], "do not fit")
    check_rejects(device, "RoiAlign", [x, box, i64([0])], [x, box * 1e20, i64([0])], "samples")
    good = f32([[0, 0, 0, 2, 2]])
    bad = f32([[-1, 0, 0, 2, 2]])
    check_rejects(device, "MaxRoiPool", [x, good], [x, bad], "image index", pooled_shape=[2, 2])
