"""Loading the provider into ONNX Runtime."""

import threading
import warnings
from typing import TYPE_CHECKING

from ._native import get_library_path
from ._options import ProviderOptions, as_texts, first_error

# It is imported on first use, so that `ort-mlx run` leaves a program to import it when it is ready to.
if TYPE_CHECKING:
    import onnxruntime

_registering = threading.Lock()


def get_ep_name() -> str:
    """The provider's name in ONNX Runtime."""
    return "MLXExecutionProvider"


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [get_ep_name()]


def vendor() -> str:
    """The provider's vendor name in ONNX Runtime."""
    return "ort-mlx"


def version() -> str:
    """This package's version."""
    from importlib import metadata  # slow to import, and seldom needed

    return metadata.version("ort-mlx")


def _devices() -> "list[onnxruntime.OrtEpDevice]":
    import onnxruntime

    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == get_ep_name()]


def register_execution_provider_library(registration_name: str | None = None) -> None:
    """Makes the provider available to sessions. Does nothing if it is already, under any name."""
    import onnxruntime

    with _registering:
        if not _devices():
            onnxruntime.register_execution_provider_library(
                registration_name or get_ep_name(), get_library_path()
            )


def append_to_session_options(
    options: "onnxruntime.SessionOptions", provider_options: ProviderOptions | None = None
) -> None:
    """Registers the provider and adds it to `options`, with provider options such as `device`."""
    register_execution_provider_library()
    texts = as_texts(provider_options)
    # The session will fail, but ONNX Runtime puts a long C++ signature before the reason.
    if error := first_error(texts):
        warnings.warn(error, RuntimeWarning, stacklevel=2)
    options.add_provider_for_devices(_devices()[:1], texts)
