"""EmbedLayerNormalization, in floats and in 8 bits."""

import numpy as np
import pytest

from support.harness import check_op, check_rejects, rand

NODE = {"domain": "com.microsoft", "outputs": 3}


def operands(dtype=np.float32, **changes):
    given = {
        "ids": np.int32([[1, 5, 0], [6, 2, 2]]),
        "segment_ids": np.int32([[0, 0, 1], [1, 0, 1]]),
        "words": rand(7, 8, dtype=dtype),
        "positions": rand(4, 8, dtype=dtype),
        "segments": rand(2, 8, dtype=dtype),
        "gain": rand(8, dtype=dtype),
        "bias": rand(8, dtype=dtype, seed=1),
        "mask": np.int32([[1, 1, 0], [1, 1, 1]]),
        "position_ids": None,
    }
    return list({**given, **changes}.values())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": np.float16},
        {"mask": None},
        {"segment_ids": None, "segments": None},
        {"position_ids": np.int32([[3, 1, 0]])},
        {"position_ids": np.int32([[3, 1, 0], [2, 2, 1]])},
        dict.fromkeys(["ids", "segment_ids", "mask"], np.zeros((0, 3), np.int32)),
    ],
)
def test_embedding(device, changes):
    check_op(device, "EmbedLayerNormalization", operands(**changes), epsilon=1e-3, **NODE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": np.int32([[1, 7, 0], [0, 0, 0]])}, "id 7 is outside"),
        ({"ids": np.int32([[1, -1, 0], [0, 0, 0]])}, "id -1 is outside"),
        ({"segment_ids": np.int32([[0, 0, 1]])}, "shape of the ids"),
        ({"positions": rand(2, 8)}, "more than the 2 positions"),
        ({"segments": rand(2, 1)}, "not 8 wide"),
    ],
)
def test_bad_input_is_an_error(device, changes, message):
    check_rejects(device, "EmbedLayerNormalization", operands(), operands(**changes), message, **NODE)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("changes", [{}, {"mask": None}, {"segment_ids": None, "segments": None}])
def test_quantized_embedding(device, dtype, changes):
    inputs = operands(dtype, **changes)[:8]
    tables = list(enumerate(inputs[2:7], 1))
    scales = [None if table is None else np.float32(0.07 * at) for at, table in tables]
    zeros = [None if table is None else dtype(at) for at, table in tables]
    node = {"domain": "com.microsoft", "outputs": 2, "epsilon": 1e-3}
    check_op(device, "QEmbedLayerNormalization", inputs + scales + zeros, **node)
