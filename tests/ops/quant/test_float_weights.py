import ml_dtypes
import numpy as np
import pytest

from support.harness import (
    assert_gives,
    check_op,
    check_rejects,
    counting,
    cpu_session,
    measured,
    mlx_session,
    node_model,
    rand,
)
from support.transformer import MS, check_as, each_float, pack, random_codes

FLOAT8 = ml_dtypes.float8_e4m3fn


def bnb4(x, rows, columns, block=16, **node):
    count = rows * columns
    codes = random_codes(8, (count + 1) // 2).astype(np.uint8)
    inputs = [x, codes, (np.abs(rand(-(-count // block))) + 0.1) / 4]
    return inputs, {"domain": MS, "N": rows, "K": columns, "block_size": block, "quant_type": 1} | node


@each_float
@pytest.mark.parametrize("tokens", [(), (2, 1), (3, 4)], ids=str)
@pytest.mark.parametrize(("columns", "block", "kind"), [(64, 32, 0), (320, 64, 1), (24, 16, 1), (7, 16, 0)])
def test_bnb4(device, dtype, columns, block, kind, tokens):
    inputs, node = bnb4(rand(*tokens, columns), 11, columns, block, quant_type=kind)
    check_as(device, dtype, "MatMulBnb4", inputs, weights=[1, 2], **node)


@pytest.mark.parametrize("tokens", [0, 3])
def test_bnb4_without_the_transpose(device, tokens):
    inputs, node = bnb4(rand(tokens, 5), 5, 32, transB=0)
    # The CPU provider misreads the weights in this form, so it only expands them here.
    model, feed = node_model(
        "MatMulBnb4", [np.eye(32, dtype=np.float32), *inputs[1:]], **node | {"transB": 1}
    )
    weights = cpu_session(model).run(None, feed)[0].T
    check_op(device, "MatMulBnb4", inputs, want=[inputs[0] @ weights], **node)


def test_bnb4_of_other_sizes_is_an_error(device):
    good, node = bnb4(rand(2, 32), 4, 32)
    check_rejects(device, "MatMulBnb4", good, [rand(2, 16), *good[1:]], "32 inputs", **node)
    check_rejects(device, "MatMulBnb4", good, [*good[:2], rand(7)], "absmax", **node)


def test_a_step_on_metal_does_not_expand_coded_weights():
    inputs, node = bnb4(rand(1, 256), 64, 256)
    model, feed = node_model("MatMulBnb4", inputs, constant=[1, 2], **node)
    session = mlx_session(model, "cpu_as_gpu")
    with counting() as moved:
        session.run(None, feed)
    assert moved["kernels"] == 1


def check_product(device, op, inputs, x, weights, **node):
    """The CPU provider has neither operator. The last input is the bias."""
    want = x.astype(np.float64) @ weights.T + inputs[-1]
    model, feed = node_model(op, inputs, constant=range(1, len(inputs)), domain=MS, **node)
    assert_gives(mlx_session(model, device), feed, [want.astype(np.float16)], 8e-3)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(("columns", "block"), [(128, 16), (40, 16), (40, 32)])
def test_fp4(device, columns, block, tokens):
    x = rand(tokens, columns, dtype=np.float16) * 8
    codes = random_codes(4, 10, columns)
    # Without the overall scale, these sums would overflow float16.
    scales = (np.abs(rand(10, -(-columns // block))) * 100 + 200).clip(0, 448).astype(FLOAT8)
    overall = np.float32(2e-5)
    values = codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    weights = values * np.repeat(scales.astype(np.float64), block, 1)[:, :columns] * overall
    inputs = [x, pack(codes, 4), scales.view(np.uint8), overall, np.float32(3), rand(10, dtype=np.float16)]
    check_product(device, "MatMulBlockQuantizedFp4Weight", inputs, x, weights, block_size=block)


@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.parametrize(("columns", "block", "step"), [(256, 128, None), (50, 16, np.float32(1 / 256))])
def test_fp8(device, columns, block, step, tokens):
    x = rand(2, tokens, columns, dtype=np.float16)
    codes = (rand(10, columns) * 64).astype(FLOAT8)
    scales = (np.abs(rand(10, -(-columns // block))) + 0.5) / 1024
    weights = codes.astype(np.float64) * np.repeat(scales, block, 1)[:, :columns]
    rounded = x if step is None else (x / step).clip(-448, 448).astype(FLOAT8).astype(np.float32) * step
    inputs = [x, codes, scales, step, rand(10, dtype=np.float16)]
    check_product(device, "MatMulBlockQuantizedFp8Weight", inputs, rounded, weights, block_size=block)


def test_a_product_with_float4_weights_makes_way_for_a_small_session():
    alone, beside = measured("""
        # Code 2 stands for one in float4, and byte 56 for one in float8.
        codes = np.full((256, 256), 0x22, np.uint8)
        scales = np.full((256, 32), 56, np.uint8)
        x = rand(3001, 512, dtype=np.float16)
        op = "MatMulBlockQuantizedFp4Weight"
        model, feed = node_model(op, [x, codes, scales, f32(1)], domain="com.microsoft", constant=[1, 2, 3])
        large = mlx_session(model, "cpu")
        small = mlx_session(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), "cpu")
        want = x.sum(1, np.float32, keepdims=True).repeat(256, 1).astype(np.float16)
        evaluations = []
        for _ in range(2):
            with counting() as work:
                assert_close(large.run(None, feed), [want])
            evaluations.append(work["evaluations"])
            for _ in range(10):
                small.run(None, {"x": rand(4)})
        print(evaluations)
    """)
    assert beside > alone
