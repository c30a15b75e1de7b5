"""Provider options as Python gives them, and as the library takes them."""

import os
from collections.abc import Mapping, Sequence

from ._native import option_error

Value = str | int | os.PathLike[str] | Sequence[str]
ProviderOptions = Mapping[str, Value]


def _text(name: str, value: Value) -> str:
    if isinstance(value, bool) and name == "compile":
        return "on" if value else "off"
    if isinstance(value, int):
        return f"{value:d}"
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(map(str, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def as_texts(options: ProviderOptions | None) -> dict[str, str]:
    return {name: _text(name, value) for name, value in (options or {}).items()}


def first_error(texts: Mapping[str, str]) -> str | None:
    """Why a session would refuse these options, if it would."""
    return next(filter(None, (option_error(name, text) for name, text in texts.items())), None)
