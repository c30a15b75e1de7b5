"""Runs ONNX Runtime's models on MLX.

import ort_mlx

ort_mlx.enable()  # from here on, each new session gets MLX first, whichever library makes it
"""

from ._native import MemoryStats, counters, get_library_path, memory_stats, reset_peak_memory
from ._registration import (
    append_to_session_options,
    get_ep_name,
    get_ep_names,
    register_execution_provider_library,
    vendor,
    version,
)
from ._switch import disable, enable, enabled

ep_name = get_ep_name
library_path = get_library_path

__all__ = [
    "MemoryStats",
    "append_to_session_options",
    "counters",
    "disable",
    "enable",
    "enabled",
    "ep_name",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "library_path",
    "memory_stats",
    "register_execution_provider_library",
    "reset_peak_memory",
    "vendor",
    "version",
]
