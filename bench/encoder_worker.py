"""The hand-written side of encoder.py: answers each line with the seconds that a run takes.

It reads weights.npz and feed.npz, and writes answer.npy, in the current folder.
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from mlx_lm_worker import share_blas

HEADS = 12
EPSILON = 1e-12


class Mlx:
    def __init__(self, on_gpu: bool, provider: str) -> None:
        # The provider's own setting, so that float32 means float32 on both sides.
        os.environ.setdefault("MLX_ENABLE_TF32", "0")
        if sys.platform == "linux":
            share_blas(provider)
        self.mx = mx = importlib.import_module("mlx.core")
        mx.set_default_device(mx.gpu if on_gpu else mx.cpu)
        if not on_gpu:
            # Fusing there would run a C++ compiler, which the provider never does.
            mx.disable_compile()
        self.array = mx.array
        self.addmm = mx.addmm
        self.gelu = importlib.import_module("mlx.nn").gelu

    def norm(self, x: Any, gain: Any, bias: Any) -> Any:
        return self.mx.fast.layer_norm(x, gain, bias, EPSILON)

    def attend(self, q: Any, k: Any, v: Any, mask: Any) -> Any:
        return self.mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)

    def to_host(self, x: Any) -> Any:
        return np.array(x)


class Torch:
    def __init__(self, on_gpu: bool, _: str) -> None:
        torch = importlib.import_module("torch")
        device = torch.accelerator.current_accelerator() if on_gpu else "cpu"
        self.array = lambda values: torch.from_numpy(values).to(device)
        self.functions = torch.nn.functional
        self.addmm = lambda bias, x, matrix: self.functions.linear(x, matrix.T, bias)
        self.gelu = self.functions.gelu
        self.attend = self.functions.scaled_dot_product_attention

    def norm(self, x: Any, gain: Any, bias: Any) -> Any:
        return self.functions.layer_norm(x, gain.shape, gain, bias, EPSILON)

    def to_host(self, x: Any) -> Any:
        return x.cpu().numpy()


def bert(on: Mlx | Torch, weights: dict[str, Any]) -> Callable[..., Any]:
    layers = sum(name.endswith("query.bias") for name in weights)
    words, kinds, places = (
        weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "token_type", "position")
    )

    def linear(x: Any, name: str) -> Any:
        return on.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"])

    def norm(x: Any, name: str) -> Any:
        return on.norm(x, weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"])

    def run(input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        batch, length = input_ids.shape
        x = norm(words[on.array(input_ids)] + kinds[on.array(token_type_ids)] + places[:length], "embeddings")
        mask = on.array(attention_mask)[:, None, None] > 0
        for name in (f"encoder.layer.{layer}" for layer in range(layers)):
            q, k, v = (
                linear(x, f"{name}.attention.self.{part}").reshape(batch, length, HEADS, -1).swapaxes(1, 2)
                for part in ("query", "key", "value")
            )
            joined = on.attend(q, k, v, mask).swapaxes(1, 2).reshape(x.shape)
            x = norm(linear(joined, f"{name}.attention.output.dense") + x, f"{name}.attention.output")
            inner = on.gelu(linear(x, f"{name}.intermediate.dense"))
            x = norm(linear(inner, f"{name}.output.dense") + x, f"{name}.output")
        return on.to_host(x)

    return run


def main() -> None:
    framework, device, provider = sys.argv[1:]
    on = (Mlx if framework == "mlx" else Torch)(device == "gpu", provider)
    run = bert(on, {name: on.array(values) for name, values in np.load("weights.npz").items()})
    feed = dict(np.load("feed.npz"))
    np.save("answer.npy", run(**feed))
    for _ in sys.stdin:
        start = time.perf_counter()
        run(**feed)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
