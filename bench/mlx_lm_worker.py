"""mlx-lm's side of decoder.py: answers `[tokens, restart]` lines with the seconds in all and in building."""

import ctypes
import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORWARDER = """
typedef void sgemm(int, int, int, int, int, int, float, void*, int, void*, int, float, void*, int);
sgemm* target;
void cblas_sgemm(int layout, int ta, int tb, int m, int n, int k, float alpha, void* a, int lda,
                 void* b, int ldb, float beta, void* c, int ldc) {
  target(layout, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
"""


def share_blas(provider: str) -> None:
    """Has the MLX that is imported next call the provider's matrix product, not its wheel's slow one."""
    sgemm = ctypes.cast(ctypes.CDLL(provider).ort_mlx_sgemm, ctypes.c_void_p)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/forwarder.so"
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=FORWARDER, text=True, check=True)
        ctypes.c_void_p.in_dll(ctypes.CDLL(library, ctypes.RTLD_GLOBAL), "target").value = sgemm.value


def main() -> None:
    source, precision, device, provider = sys.argv[1:]
    if sys.platform == "linux":
        share_blas(provider)
    names = ["mlx.core", "mlx.nn", "mlx_lm.utils", "mlx_lm.models.cache"]
    mx, nn, utils, caches = map(importlib.import_module, names)
    mx.set_default_device(mx.gpu if device == "gpu" else mx.cpu)

    # As the genai builder has it: float32 activations, and 4 bits in blocks of 32, the embedding too.
    model, _ = utils.load_model(Path(source))
    model.set_dtype(mx.float32)
    if precision == "int4":
        nn.quantize(model, group_size=32, bits=4)
    mx.eval(model.parameters())

    for tokens, restart in map(json.loads, sys.stdin):
        if restart:
            cache = caches.make_prompt_cache(model)
        start = time.perf_counter()
        logits = model(mx.array([tokens]), cache=cache)
        built = time.perf_counter()
        mx.eval(logits)
        print(json.dumps([time.perf_counter() - start, built - start]), flush=True)


if __name__ == "__main__":
    main()
