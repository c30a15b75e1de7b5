"""Finds the ONNX file behind whatever ONNX Runtime would take as a model."""

import json
from pathlib import Path

from . import sessions
from .console import failing_as, progress

GENAI_CONFIG = "genai_config.json"


def onnx_file(path: Path, scratch: Path) -> Path:
    """A genai folder stands for its decoder, and an .ort file is converted into `scratch`."""
    if (path / GENAI_CONFIG).is_file():
        with failing_as(f"cannot find the decoder in {path / GENAI_CONFIG}"):
            path /= json.loads((path / GENAI_CONFIG).read_bytes())["model"]["decoder"]["filename"]
    if path.suffix.lower() != ".ort":
        return path
    # The format hides its nodes from the onnx package, and their placement from us.
    converted = scratch / "converted.onnx"
    with progress(f"Reading {path.name}"), failing_as(f"cannot read {path} as an .ort model"):
        sessions.save_as_onnx(path, converted)
    return converted
