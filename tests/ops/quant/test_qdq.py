"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

import numpy as np
import pytest
from ml_dtypes import float8_e8m0fnu
from onnx import TensorProto, helper

from support.harness import check, check_op, check_rejects, f32, mlx_session, parse, rand

WHOLE_BYTES = [np.uint8, np.int8, np.uint16, np.int16]
# The scale's shape and the attributes, for an input of [3, 5, 4].
GRANULARITIES = [
    ((), {}),
    ((1,), {"axis": 7}),
    ((5,), {}),
    ((3,), {"axis": 0}),
    ((4,), {"axis": -1}),
    ((3, 5, 2), {"axis": -1, "block_size": 2}),
    ((3, 2, 4), {"block_size": 3}),
    ((1, 5, 4), {"axis": 0, "block_size": 64}),
]


def scales(*shape, dtype=np.float32):
    return np.asarray(np.abs(rand(*shape)) / 50 + 0.01, dtype)


@pytest.mark.parametrize("dtype", WHOLE_BYTES)
@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
def test_granularities(device, dtype, shape, attributes):
    parameters = [scales(*shape), rand(*shape, dtype=dtype)]
    check_op(device, "QuantizeLinear", [3 * rand(3, 5, 4), *parameters], **attributes)
    check_op(device, "DequantizeLinear", [rand(3, 5, 4, dtype=dtype), *parameters], tolerance=0, **attributes)


@pytest.mark.parametrize(
    "node", [{"opset": 10}, {"opset": 13}, {"opset": 19}, {"opset": 25}, {"domain": "com.microsoft"}]
)
def test_versions_without_a_zero_point(device, node):
    check_op(device, "QuantizeLinear", [rand(3, 4), f32(0.01)], **node)
    check_op(device, "DequantizeLinear", [rand(3, 4, dtype=np.int8), f32(0.01)], **node)


@pytest.mark.parametrize("dtype", WHOLE_BYTES)
def test_ties_go_to_even_before_the_zero_point_and_the_rest_saturates(device, dtype):
    x = f32([0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 1e5, -1e5, 3e38, -3e38, np.inf, -np.inf, np.nan]) / 4
    check_op(device, "QuantizeLinear", [x, f32(0.25), dtype(3)])


def test_float16(device):
    parameters = [scales(4, dtype=np.float16), rand(4, dtype=np.int16)]
    check_op(device, "QuantizeLinear", [100 * rand(50, 4, dtype=np.float16), *parameters])
    check_op(device, "DequantizeLinear", [3001 * rand(50, 4, dtype=np.int16), *parameters], tolerance=0)


def test_output_dtype(device):
    x = rand(3, 4, dtype=np.int8)
    scale = np.float16(0.3)
    check_op(device, "QuantizeLinear", [rand(3, 4), f32(0.001)], output_dtype=TensorProto.INT16)
    want = [x * np.float32(scale)]
    check_op(device, "DequantizeLinear", [x, scale], opset=23, output_dtype=TensorProto.FLOAT, want=want)


def test_int32_biases(device):
    x = np.int32([2**31 - 1, -(2**31), 2**24 + 1, -5])
    check_op(device, "DequantizeLinear", [x, scales(4), np.zeros(4, np.int32)], axis=0, tolerance=0)


def round_trip(to, scale, zero, **attributes):
    """NumPy has no narrow types to feed or fetch, so they stay inside the model."""
    listed = "".join(f"{name} = {value}, " for name, value in attributes.items())
    model = parse(
        f"""g (float[A, B, C] x) => (float[A, B, C] y) {{
            q = QuantizeLinear<{listed} output_dtype = {to}>(x, scale, zero)
            y = DequantizeLinear<{listed.replace("saturate = 0, ", "")} output_dtype = 1>(q, scale, zero)
        }}""",
        opset=25,
        scale=scale,
        zero=zero.astype(helper.tensor_dtype_to_np_dtype(to)),
    )
    model.ir_version = 13
    return model


@pytest.mark.parametrize("to", [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2])
@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
def test_narrow_integers(device, to, shape, attributes):
    model = round_trip(to, scales(*shape), rand(*shape, dtype=np.uint8) % 2, **attributes)
    check(model, device, {"x": rand(3, 5, 4) / 8}, tolerance=0)


FLOAT8 = [
    TensorProto.FLOAT8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ,
    TensorProto.FLOAT8E5M2,
    TensorProto.FLOAT8E5M2FNUZ,
]


@pytest.mark.parametrize("to", FLOAT8)
@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES[::2])
def test_float8(device, to, shape, attributes):
    model = round_trip(to, scales(*shape), np.zeros(shape), **attributes)
    check(model, device, {"x": rand(3, 5, 4) * f32([1e-4, 0.1, 5, 3000])}, tolerance=0)


@pytest.mark.parametrize("to", [*FLOAT8, TensorProto.FLOAT4E2M1])
def test_narrow_floats_without_saturation(device, to):
    """The CPU provider lacks float4, and strays from the standard just past float8's range."""
    x = rand(3, 5, 4) * f32([1, 5, 1e3, 1e5])
    (y,) = mlx_session(round_trip(to, f32(2), f32(0), saturate=0), device).run(None, {"x": x})
    np.testing.assert_array_equal(y, 2 * f32((x / 2).astype(helper.tensor_dtype_to_np_dtype(to))))


def test_scales_that_are_powers_of_two(device):
    scale = f32([0.25, 1, 2**-7, 2, 0.5])
    x = rand(3, 5, 4)
    model = round_trip(TensorProto.INT16, scale.astype(float8_e8m0fnu), np.zeros(5))
    (y,) = mlx_session(model, device).run(None, {"x": x})
    np.testing.assert_array_equal(y, np.round(x / scale[:, None]) * scale[:, None])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_scalars_and_empty_tensors(device, shape):
    check_op(device, "QuantizeLinear", [rand(*shape), f32(0.01), np.int8(1)])
    check_op(device, "DequantizeLinear", [rand(*shape, dtype=np.int8), f32(0.01), np.int8(1)])


def test_a_block_size_far_past_the_axis(device):
    x = rand(2, 3, dtype=np.int8)
    scale = scales(2, 1)
    check_op(device, "DequantizeLinear", [x, scale], block_size=2**63 - 1, want=[x * scale])


@pytest.mark.parametrize(
    "x", [rand(40, 30), np.abs(rand(7)), -np.abs(rand(7)), np.zeros(3, np.float32), f32(2), rand(0, 2)]
)
def test_dynamic_quantization(device, x):
    check_op(device, "DynamicQuantizeLinear", [x], outputs=3, tolerance=0)


@pytest.mark.parametrize(
    ("good", "scale", "zero", "attributes", "message"),
    [
        ((4,), (3,), (3,), {}, "does not fit axis 1"),
        ((4,), (4,), (3,), {}, "shape of the scale"),
        ((), (4,), (4,), {"axis": 2}, "axis 2 is out of range"),
        ((3, 2), (3, 3), (3, 3), {"block_size": 2}, "does not fit blocks of 2"),
    ],
)
def test_parameters_that_do_not_fit_are_errors(device, good, scale, zero, attributes, message):
    x = rand(3, 4)
    inputs = [x, scales(*good), rand(*good, dtype=np.int8)], [x, scales(*scale), rand(*zero, dtype=np.int8)]
    check_rejects(device, "QuantizeLinear", *inputs, message, **attributes)
