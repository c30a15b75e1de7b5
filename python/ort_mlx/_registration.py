"""Loading the provider into ONNX Runtime."""

import threading
from collections.abc import Mapping

import onnxruntime

from ._native import get_library_path

_registering = threading.Lock()


def get_ep_name() -> str:
    """The provider's name in ONNX Runtime."""
    return "MLXExecutionProvider"


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [get_ep_name()]


def version() -> str:
    """This package's version."""
    from importlib import metadata  # slow to import, and seldom needed

    return metadata.version("ort-mlx")


def _devices() -> list[onnxruntime.OrtEpDevice]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == get_ep_name()]


def register_execution_provider_library(registration_name: str | None = None) -> None:
    """Makes the provider available to sessions. Does nothing if it is already, under any name."""
    with _registering:
        if not _devices():
            onnxruntime.register_execution_provider_library(
                registration_name or get_ep_name(), get_library_path()
            )


def append_to_session_options(
    options: onnxruntime.SessionOptions, provider_options: Mapping[str, str | int] | None = None
) -> None:
    """Registers the provider and adds it to `options`, with provider options such as `device`."""
    register_execution_provider_library()
    texts = {
        name: f"{value:d}" if isinstance(value, int) else value
        for name, value in (provider_options or {}).items()
    }
    options.add_provider_for_devices(_devices()[:1], texts)
