"""What the checks of every system's wheel share."""

import re
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEADER = (ROOT / "include/onnxruntime/mlx_provider.h").read_text()
ENTRY_POINTS = {"CreateEpFactories", "ReleaseEpFactory", *re.findall(r"\b(OrtMlx\w+)\(", HEADER)}


def unpack_wheel(variant, folder):
    """Unpacks the wheel as pip would, and returns its file's path and its metadata."""
    (wheel,) = (ROOT / "dist" / variant).glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return wheel, Distribution.at(next(folder.glob("*.dist-info")))
