"""The switch that puts MLX first in every new session, whichever library makes it.

Nothing here starts MLX before a session needs it, so a process may enable and then fork.
"""

import contextlib
import functools
from collections.abc import Iterator

from .._options import ProviderOptions, as_texts, first_error
from . import genai, imports, ledger, sessions, state


def enable(provider_options: ProviderOptions | None = None) -> None:
    """Gives MLX first place in each new `InferenceSession` and onnxruntime-genai model.

    It holds for all threads, and for the Python processes started from now on. `claim` defaults to
    `worthwhile`. A bad option raises `ValueError`.
    """
    texts = as_texts(provider_options)
    if error := first_error(texts):
        raise ValueError(error)
    _install()
    state.switch(texts)


def disable() -> None:
    """Leaves new sessions as their libraries ask. Those that exist keep their providers."""
    state.switch(None)


@contextlib.contextmanager
def enabled(provider_options: ProviderOptions | None = None) -> Iterator[None]:
    """`enable()` for a block, after which the switch is as it was."""
    before = state.options()
    enable(provider_options)
    try:
        yield
    finally:
        state.switch(before)


def inherit() -> None:
    """Takes the switch over from the process that started this one."""
    if state.inherit():
        _install()
        ledger.report_at_exit()


@functools.cache
def _install() -> None:
    """The wrappers stay for good, and pass each call on unchanged while the switch is off."""
    imports.once_imported("onnxruntime", sessions.install)
    imports.once_imported("onnxruntime_genai", genai.install)
