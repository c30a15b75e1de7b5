"""Whether the switch is on, in this process and in those that it starts."""

import json
import os
import sys
import warnings
from pathlib import Path

from .._messages import cause, one_line

# A new Python finds our sitecustomize.py on its path, and that reads the options from the variable.
VARIABLE = "ORT_MLX_ENABLED"
STARTUP = str(Path(__file__).with_name("startup"))

_options: dict[str, str] | None = None


def options() -> dict[str, str] | None:
    """What `enable()` was given, or `None` while the switch is off."""
    return _options


def switch(new: dict[str, str] | None) -> None:
    global _options
    _options = new
    old_path = os.environ.get("PYTHONPATH")
    path = [entry for entry in old_path.split(os.pathsep) if entry != STARTUP] if old_path else []
    if new is None:
        os.environ.pop(VARIABLE, None)
    else:
        os.environ[VARIABLE] = json.dumps(new)
        path.insert(0, STARTUP)
    if path:
        os.environ["PYTHONPATH"] = os.pathsep.join(path)
    else:
        os.environ.pop("PYTHONPATH", None)


def inherit() -> bool:
    """Whether the parent had the switch on."""
    global _options
    _options = json.loads(os.environ.get(VARIABLE, "null"))
    return _options is not None


def with_default_claim(given: dict[str, str]) -> dict[str, str]:
    """A provider option would hide the environment's choice, so the default yields to that."""
    return given if "ONNXRUNTIME_EP_MLX_CLAIM" in os.environ else {"claim": "worthwhile"} | given


def warn_of_fallback(model: str, error: Exception) -> None:
    """The warning points at the line that asked for the model."""
    level = 1
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("ort_mlx.", "onnxruntime.")):
        frame = frame.f_back
        level += 1
    message = f"ort-mlx: {model} was loaded without MLX: {cause(error)}"
    warnings.warn(one_line(message), RuntimeWarning, stacklevel=level)
