"""Network layers in bfloat16, which NumPy cannot feed and the CPU provider cannot run."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from support.harness import assert_close, cpu_session, mlx_session, parse, rand


@pytest.mark.parametrize(
    ("layer", "shape", "weights"),
    [
        ("Conv<group = 2>", (1, 4, 5, 5), [(4, 2, 3, 3), (4,)]),
        ("ConvTranspose<strides = [2]>", (1, 4, 5), [(4, 2, 3)]),
        ("DeformConv", (1, 2, 3, 3), [(2, 2, 2, 2), (1, 8, 2, 2)]),
        ("MaxPool<kernel_shape = [3], pads = [1, 1]>", (1, 2, 7), []),
        ("AveragePool<kernel_shape = [600], strides = [100]>", (1, 2, 700), []),
        ("LpPool<kernel_shape = [600], strides = [100]>", (1, 2, 700), []),
        ("GlobalAveragePool", (1, 2, 700), []),
        ("BatchNormalization", (2, 3, 4), [(3,)] * 4),
        ("InstanceNormalization", (1, 2, 700), [(2,)] * 2),
        ("LayerNormalization", (2, 700), [(700,)]),
        ("LpNormalization", (2, 700), []),
        ("LRN<size = 3>", (1, 4, 2, 2), []),
        ("LSTM<hidden_size = 2>", (5, 1, 3), [(1, 8, 3), (1, 8, 2)]),
        ("GRU<hidden_size = 2>", (5, 1, 3), [(1, 6, 3), (1, 6, 2)]),
        ("DFT", (1, 8, 1), []),
    ],
)
def test_bfloat16(device, layer, shape, weights):
    def model(code, dtype):
        arrays = {
            f"w{at}": abs(rand(*dims)).astype(bfloat16).astype(dtype) for at, dims in enumerate(weights)
        }
        nodes = f"a = Cast<to = {code}>(x) b = {layer}({', '.join(['a', *arrays])}) y = Cast<to = 1>(b)"
        return parse(f"g (float[] x) => (float[] y) {{ {nodes} }}", 22, **arrays)

    feed = {"x": (rand(*shape) + 1).astype(bfloat16).astype(np.float32)}
    want = cpu_session(model(1, np.float32)).run(None, feed)
    assert_close(mlx_session(model(16, bfloat16), device).run(None, feed), want, 2e-2)
