import numpy as np
import pytest

from support.harness import check_op, check_rejects, rand
from support.transformer import MS, check_as, each_float


@each_float
@pytest.mark.parametrize(("op", "opset"), [("RMSNormalization", 23), ("SimplifiedLayerNormalization", 21)])
@pytest.mark.parametrize(("axis", "gain"), [(-1, (8,)), (1, (3, 8)), (1, (8,)), (-1, (3, 1))])
def test_rms_norm(device, dtype, op, opset, axis, gain):
    # Squares of these overflow float16.
    inputs = [rand(2, 3, 8) * 1000, rand(*gain)]
    check_as(device, dtype, op, inputs, weights=[1], opset=opset, axis=axis, epsilon=1e-3)


def test_rms_norm_gives_statistics_and_takes_float64_and_empty_tensors(device):
    check_op(device, "SimplifiedLayerNormalization", [rand(2, 3, 8), rand(8)], outputs=2)
    check_op(device, "RMSNormalization", [rand(0, 8), rand(8)], opset=23)
    x = rand(2, 8, dtype=np.float64)
    gain = rand(8, dtype=np.float64)
    want = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * gain
    check_op(device, "RMSNormalization", [x, gain], want=[want], opset=23, epsilon=0.5)


@each_float
@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("op", "vectors"),
    [
        ("SkipLayerNormalization", 1),
        ("SkipLayerNormalization", 3),
        ("SkipSimplifiedLayerNormalization", 1),
        ("SkipSimplifiedLayerNormalization", 2),
    ],
)
def test_skip_norm(device, dtype, op, vectors, skip):
    inputs = [rand(2, 3, 8), rand(*skip, seed=1), *(rand(8, seed=seed) for seed in range(vectors))]
    node = {"domain": MS, "outputs": 4, "float32_outputs": (1, 2)}
    check_as(device, dtype, op, inputs, weights=range(2, len(inputs)), **node)


def test_skip_norm_rejects_a_gain_of_another_size(device):
    good = [rand(2, 3, 8), rand(2, 3, 8), rand(8)]
    bad = [*good[:2], rand(7)]
    check_rejects(device, "SkipSimplifiedLayerNormalization", good, bad, "last axis", domain=MS)
