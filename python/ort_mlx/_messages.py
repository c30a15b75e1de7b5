"""Wording that the switch and the commands share."""

import os
import re
from pathlib import Path


def one_line(text: str) -> str:
    """Keeps line breaks and terminal codes in a model's names from acting."""
    return "".join(char if char.isprintable() else " " for char in text).strip()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def cause(error: BaseException) -> str:
    """The provider's own message, without the C++ source line that ONNX Runtime puts before it."""
    before, marker, message = str(error).partition(" MLX: ")
    return (message if marker else before).strip()


def model_label(path: str | os.PathLike[str]) -> str:
    """A short name. Most files are called model.onnx, so it has their folder or their Hugging Face name."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100 (resolving would follow links into the cache's blobs)
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+(.*)", str(whole)):
        return cached[1].replace("--", "/") + cached[2]
    return str(Path(whole.parent.name, whole.name))
