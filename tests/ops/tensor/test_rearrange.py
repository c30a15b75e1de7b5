import numpy as np
import pytest

from support.harness import FLOATS, INTS, check, check_op, check_rejects, counting, f32, i64, parse, rand

MODES = ["constant", "edge", "reflect", "wrap"]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS, np.bool_])
def test_every_type_moves_unchanged(device, dtype):
    x = rand(2, 3, dtype=dtype)
    one = np.array(2**40 + 1).astype(dtype) if dtype != np.float16 else dtype(1)
    check_op(
        device, "Pad", [x, i64([1, 0, 0, 2]), one], want=[np.pad(x, [(1, 0), (0, 2)], constant_values=one)]
    )
    check_op(device, "Tile", [x, i64([2, 3])], want=[np.tile(x, (2, 3))])
    check_op(device, "Trilu", [x], want=[np.triu(x)])
    values = np.array([0, one], dtype)
    check_op(device, "OneHot", [i64([2, 0]), i64(3), values], want=[values[i64([[0, 0, 1], [1, 0, 0]])]])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pads", [[0, 2, 1, 0, 1, 3], [1, -1, 2, 0, 1, -2], [0, -1, -2, -1, 0, -1], [0] * 6])
def test_pad(device, mode, pads):
    check_op(device, "Pad", [rand(2, 4, 9), i64(pads)], mode=mode)


@pytest.mark.parametrize("mode", MODES[1:])
def test_pad_wider_than_the_axis(device, mode):
    x = rand(1, 3, 8)
    want = np.pad(x, [(2, 1), (7, 9), (0, 0)], mode)
    check_op(device, "Pad", [x, i64([7, 2, 9, 1]), None, i64([-2, 0])], mode=mode, want=[want])


def test_pad_edge_cases(device):
    check_op(device, "Pad", [rand(2, 3)], opset=10, pads=[1, 0, 0, -1], value=1.5)
    check_op(device, "Pad", [rand(0, 3), i64([1, 0, 1, 1]), f32([2])])
    check_op(device, "Pad", [rand(0, 3), i64([0, 1, 0, 1])], mode="edge")
    check_op(device, "Pad", [rand(3), i64([-2, -1])])
    check_op(device, "Pad", [rand(3), i64([-5, 4]), f32(7)], want=[f32([7, 7])])
    check_op(device, "Pad", [f32(3), i64([])], want=[f32(3)])


@pytest.mark.parametrize(("sizes", "axes"), [([2, 8, 4], {}), ([3, 7], {"axes": [-1, 0]})])
def test_center_crop_pad(device, sizes, axes):
    check_op(device, "CenterCropPad", [rand(5, 5, 4), i64(sizes)], **axes)


@pytest.mark.parametrize(
    ("shape", "repeats"),
    [((2, 1, 3), [2, 4, 1]), ((2, 3), [0, 2]), ((0, 3), [2, 2]), ((2, 3), [1, 1]), ((), [])],
)
def test_tile(device, shape, repeats):
    check_op(device, "Tile", [rand(*shape), i64(repeats)], want=[np.tile(rand(*shape), repeats)])


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [-(2**40), -2, 1, 4, 2**40])
def test_trilu_zeroes_even_infinities(device, upper, k):
    check_op(device, "Trilu", [rand(2, 3, 5) * np.inf, i64(k)], upper=upper)


@pytest.mark.parametrize("axis", [0, 1, -1, -3])
def test_one_hot_leaves_out_of_range_indices_off(device, axis):
    check_op(device, "OneHot", [i64([[0, -1, 4], [-5, 2**32, -4]]), i64(4), f32([-1, 2])], axis=axis)


def test_one_hot_truncates_floats(device):
    check_op(device, "OneHot", [f32([0.9, 2.5]), f32([3.7]), f32([0, 1])], opset=9)
    check_op(device, "OneHot", [i64([]), i64(3), f32([0, 1])])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("batch", [0, 2])
def test_blocks(device, mode, batch):
    check_op(device, "DepthToSpace", [rand(batch, 18, 2, 4)], blocksize=3, mode=mode)
    check_op(device, "SpaceToDepth", [rand(batch, 2, 6, 9)], blocksize=3, mode=mode, opset=28)


def test_reverse_sequence(device):
    check_op(device, "ReverseSequence", [rand(4, 3, 2), i64([4, 0, 2])])
    check_op(device, "ReverseSequence", [rand(2, 5), i64([1, 4])], time_axis=1, batch_axis=0)
    check_op(device, "ReverseSequence", [rand(0, 2), i64([0, 0])])


@pytest.mark.parametrize(
    ("node", "operand", "kernels"),
    [
        ("Pad(first, operand)", i64([0, 0, 1, 2, 0, 0, 2, 1]), 1),
        ('Pad<mode = "reflect">(first, operand)', i64([0, 0, 1, 2, 0, 0, 2, 1]), 2),
        ("Tile(first, operand)", i64([1, 1, 2, 1]), 1),
        ('Resize(first, "", operand)', f32([1, 1, 2, 2]), 2),
        ('Resize<mode = "linear">(first, "", operand)', f32([1, 1, 1.5, 1]), 5),
    ],
)
def test_channels_last_images_are_not_copied_to_channels_first(device, node, operand, kernels):
    model = parse(
        f"""g (float[1, 4, 6, 8] x) => (float[1, H, W, 8] y) {{
            first = Transpose<perm = [0, 3, 1, 2]>(x)
            changed = {node}
            y = Transpose<perm = [0, 2, 3, 1]>(changed)
        }}""",
        operand=operand,
    )
    session = check(model, device, {"x": rand(1, 4, 6, 8)})
    with counting() as moved:
        session.run(None, {"x": rand(1, 4, 6, 8)})
    assert moved["kernels"] <= kernels


@pytest.mark.parametrize(
    ("op", "good", "bad", "message", "attributes"),
    [
        ("Pad", [rand(3), i64([1, 1])], [rand(3), i64([1])], "pads do not fit", {}),
        ("Pad", [rand(3), i64([1, 1])], [rand(3), i64([-2, -2])], "an axis of -1", {}),
        ("Pad", [rand(3), i64([1, 1])], [rand(3), i64([2**63 - 1] * 2)], "an axis of", {"mode": "wrap"}),
        ("Pad", [rand(3), i64([1, 1])], [rand(0), i64([1, 1])], "is empty", {"mode": "reflect"}),
        ("Pad", [rand(3), i64([1, 1])], [rand(3, 3), i64([2**24] * 4)], "too many elements", {}),
        ("Tile", [rand(3), i64([2])], [rand(3), i64([-1])], "do not fit", {}),
        ("Tile", [rand(3), i64([2])], [rand(3), i64([2**62])], "too many", {}),
        ("Tile", [rand(3), i64([2])], [rand(2, 2**12), i64([2**29, 1])], "too many elements", {}),
        ("Trilu", [rand(2, 2)], [rand(2)], "expected matrices", {}),
        ("OneHot", [i64([0]), i64(2), f32([0, 1])], [i64([0]), i64(0), f32([0, 1])], "depth", {}),
        ("OneHot", [i64([0]), i64(2), f32([0, 1])], [i64([0]), i64(2), f32([0])], "values", {}),
        ("DepthToSpace", [rand(1, 4, 1, 1)], [rand(1, 6, 1, 1)], "6 channels", {"blocksize": 2}),
        ("SpaceToDepth", [rand(1, 1, 2, 2)], [rand(1, 1, 2, 3)], "does not divide", {"blocksize": 2}),
        ("ReverseSequence", [rand(2, 1), i64([2])], [rand(2, 1), i64([3])], "outside", {}),
        ("CenterCropPad", [rand(3), i64([2])], [rand(3), i64([-1])], "does not fit", {}),
    ],
)
def test_bad_input(device, op, good, bad, message, attributes):
    check_rejects(device, op, good, bad, message, **attributes)
