import pytest

from support.harness import check_op, i64, rand


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Affine", {"alpha": 2.0, "beta": -0.5}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.7}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 40.0}),
        ("Scale", {"scale": 0.3}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 0, 2, 1]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 3]}),
    ],
)
def test_retired_operators(device, op, attributes):
    check_op(device, op, [rand(2, 3, 5, 6)], opset=8, **attributes)


def test_dynamic_slice(device):
    check_op(device, "DynamicSlice", [rand(4, 5), i64([1]), i64([-1]), i64([1])], opset=9)
