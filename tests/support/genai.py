"""Models in onnxruntime-genai, on MLX or on the CPU provider."""

import functools

import onnxruntime_genai as og

import ort_mlx
from support.harness import MLX


@functools.cache
def _register():
    og.disable_telemetry_events()
    og.register_execution_provider_library(MLX, ort_mlx.library_path())


def genai_model(folder, device=None):
    """Without a device it runs on the CPU provider."""
    _register()
    config = og.Config(str(folder))
    config.clear_providers()
    if device:
        config.append_provider(MLX)
        config.set_provider_option(MLX, "device", device)
    return og.Model(config)
