import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

from support.element_types import SPECIALS, check_floats, some
from support.harness import FLOATS, INTS, assert_close, check, check_op, f32, mlx_session, parse, rand

NATIVE = [*FLOATS, *INTS, np.bool_]
FLOAT8 = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ]
# Every bfloat16, and the float32 on either side of it: all ties, and what is nearest to one.
EDGES = (
    ((np.arange(1 << 16, dtype=np.int64)[:, None] << 16) + [-1, 0, 1])
    .astype(np.uint32)
    .view(np.float32)
    .ravel()
)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def chain(source, *steps, result="float"):
    """The steps in a row, from `x` to `y`."""
    names = ["x", *(f"t{index}" for index in range(len(steps) - 1)), "y"]
    body = " ".join(f"{b} = {step}({a})" for step, a, b in zip(steps, names, names[1:], strict=False))
    return parse(f"g ({source}[N] x) => ({result}[N] y) {{ {body} }}", opset=26)


@pytest.mark.parametrize("source", NATIVE)
def test_between_native_types(device, source):
    x = abs(9 * rand(20, dtype=source)) if source in FLOATS else some(20, dtype=source)
    for target in NATIVE:
        check_op(device, "Cast", [x], to=code(target))


def test_special_values_scalars_and_empties(device):
    for x in (f32([*SPECIALS, 1e6]), f32(-2.7), rand(0, 2)):
        for target in (np.float16, np.bool_, np.float32):
            check_op(device, "Cast", [x], to=code(target), opset=7)
    check_op(device, "Cast", [f32([-2.7, 2.7, -3e9, 2**40])], to=T.INT64)
    check_floats(device, "Cast", [9 * rand(20)], lambda x: x.astype(np.int32), to=T.INT32)


def test_cast_like(device):
    check_op(device, "CastLike", [9 * rand(4), rand(0, dtype=np.int16)])
    check_op(device, "CastLike", [rand(4, dtype=np.int64), rand(2, dtype=np.float16)], opset=15)


@pytest.mark.parametrize("to", FLOAT8)
def test_saturating_float8(device, to):
    check(chain("float", f"Cast<to={to}>", "Cast<to=1>"), device, {"x": EDGES}, {"x": f32([])}, tolerance=0)


@pytest.mark.parametrize("to", [*FLOAT8, T.FLOAT4E2M1])
def test_overflowing_float8_and_float4(device, to):
    """The CPU provider has no float4, and departs from the standard just past float8's largest value."""
    x = EDGES[~np.isnan(EDGES)]
    session = mlx_session(chain("float", f"Cast<to={to}, saturate=0>", "Cast<to=1>"), device)
    want = x.astype(helper.tensor_dtype_to_np_dtype(to)).astype(np.float32)
    (got,) = session.run(None, {"x": x})
    assert_close([got, np.signbit(got[got == 0])], [want, np.signbit(want[want == 0])], 0)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two(device, saturate, mode):
    model = chain("float", f'Cast<to={T.FLOAT8E8M0}, saturate={saturate}, round_mode="{mode}">', "Cast<to=1>")
    check(model, device, {"x": EDGES[~np.signbit(EDGES)]}, tolerance=0)


@pytest.mark.parametrize("to", [T.UINT4, T.INT4, T.UINT2, T.INT2])
def test_narrow_integers(device, to):
    halves = np.arange(-40, 41) / 2
    for source, x in [("float", f32([*halves, 0.49999997])), ("float16", halves.astype(np.float16))]:
        check(chain(source, f"Cast<to={to}>", "Cast<to=1>"), device, {"x": x})
    model = chain("int64", f"Cast<to={to}>", f"Cast<to={T.INT4}>", "Cast<to=7>", result="int64")
    check(model, device, {"x": some(41, dtype=np.int64)})


@pytest.mark.parametrize("to", [*FLOAT8, T.FLOAT8E8M0])
def test_every_float8_code(device, to):
    codes = np.arange(256, dtype=np.uint8)
    want = codes.view(helper.tensor_dtype_to_np_dtype(to)).astype(np.float32)
    readings = [
        ("Cast<to=1>", "float", want),
        ("IsNaN", "bool", np.isnan(want)),
        ("IsInf", "bool", np.isinf(want)),
    ]
    for step, result, expected in readings[: 1 if to == T.FLOAT8E8M0 else 3]:
        session = mlx_session(chain("uint8", f"BitCast<to={to}>", step, result=result), device)
        assert_close(session.run(None, {"x": codes}), [expected], 0)


def test_bit_cast(device):
    for source, target in [
        (np.float32, np.int32),
        (np.uint16, np.float16),
        (np.int64, np.uint64),
        (bool, np.int8),
    ]:
        for x in (rand(2, 3, dtype=source), rand(dtype=source), rand(0, dtype=source)):
            check_op(device, "BitCast", [x], want=[x.view(target)], to=code(target), opset=26)
    x = np.arange(-8, 8, dtype=np.int8)
    for to, want in [(T.UINT4, x & 15), (T.FLOAT4E2M1, (x & 15).view(ml_dtypes.float4_e2m1fn))]:
        session = mlx_session(chain("int8", f"Cast<to={T.INT4}>", f"BitCast<to={to}>", "Cast<to=1>"), device)
        assert_close(session.run(None, {"x": x}), [want.astype(np.float32)])
