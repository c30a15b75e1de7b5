"""The library's own C functions, declared in include/onnxruntime/mlx_provider.h."""

import ctypes
import functools
import sys
from pathlib import Path
from typing import TypedDict


class MemoryStats(TypedDict):
    active_bytes: int
    peak_bytes: int
    cache_bytes: int
    borrowed_bytes: int
    wired_limit_bytes: int | None
    cache_limit_bytes: int | None
    memory_limit_bytes: int | None


class _Budget(ctypes.Structure):
    _fields_ = (("is_set", ctypes.c_bool), ("bytes", ctypes.c_uint64))


class _MemoryStats(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_uint64 * 3), ("budgets", _Budget * 3))


def get_library_path() -> str:
    """The file to give to ONNX Runtime's `register_execution_provider_library`."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return str(Path(__file__).resolve().parent / "lib" / f"libonnxruntime_mlx_ep.{suffix}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(get_library_path())


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError("MLX is not available in this process; set RUST_LOG=debug for the cause")


def memory_stats() -> MemoryStats:
    """MLX's memory use and budgets, for the whole process. A budget never set is `None`."""
    stats = _MemoryStats()
    _check(_library().OrtMlxGetMemoryStats(ctypes.byref(stats)))
    borrowed = ctypes.c_uint64()
    _check(_library().OrtMlxGetBorrowedBytes(ctypes.byref(borrowed)))
    active, peak, cached = stats.counts
    wired, cache, memory = (budget.bytes if budget.is_set else None for budget in stats.budgets)
    return MemoryStats(
        active_bytes=active,
        peak_bytes=peak,
        cache_bytes=cached,
        borrowed_bytes=borrowed.value,
        wired_limit_bytes=wired,
        cache_limit_bytes=cache,
        memory_limit_bytes=memory,
    )


def reset_peak_memory() -> None:
    """Starts `peak_bytes` afresh."""
    _check(_library().OrtMlxResetPeakMemory())


def counters() -> dict[str, int]:
    """Running totals of the work handed to MLX, for the whole process."""
    totals: dict[str, int] = {}
    name = ctypes.c_char_p()
    value = ctypes.c_uint64()
    while (
        _library().OrtMlxGetCounter(ctypes.c_uint64(len(totals)), ctypes.byref(name), ctypes.byref(value))
        == 0
    ):
        totals[(name.value or b"").decode()] = value.value
    return totals


def option_error(name: str, value: str) -> str | None:
    """Why a session would refuse this provider option. Asking does not start MLX."""
    message = ctypes.create_string_buffer(4096)
    texts = (text.encode(errors="backslashreplace") for text in (name, value))
    is_refused = _library().OrtMlxCheckOption(*texts, message, ctypes.c_size_t(len(message)))
    return message.value.decode() if is_refused else None
