"""Builds the provider with cargo and puts it, with MLX, inside the Python package."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import macos_toolchain
from stage_mlx import stage

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "target"
IN_CHECKOUT = ROOT / "python/ort_mlx/lib"
# build.rs links against these. The other variant of each system defines the same symbols.
LINKED_VARIANTS = ("cpu", "macos14")


def native_variant() -> str:
    if sys.platform != "darwin":
        return "cpu"
    version = [int(part) for part in platform.mac_ver()[0].split(".")]
    return "macos26" if version >= [26, 2] else "macos14"


def compile_library(profile: str, variant: str) -> Path:
    environment = {"PYTHON": sys.executable, **os.environ}
    if variant.startswith("macos") and sys.platform != "darwin":
        environment |= macos_toolchain.environment(TARGET / "macos-toolchain")
        environment["CARGO_TARGET_DIR"] = str(TARGET / "macos")
    command = ["cargo", "build", "--locked", "--profile", profile, "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE).stdout
    artifacts = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    return next(
        Path(name) for name in artifacts if Path(name).stem == "libonnxruntime_mlx_ep" and "rlib" not in name
    )


def build(profile: str, variant: str, destination: Path) -> Path:
    """Fills `destination` with the provider and MLX. Returns the folder of MLX's unpacked wheel."""
    library = compile_library(profile, variant)
    staged = library.parent
    if variant not in LINKED_VARIANTS:
        staged = TARGET / "variants" / variant
        stage(staged, variant)
    # Removing first leaves a process that has the old files mapped unharmed.
    shutil.rmtree(destination, ignore_errors=True)
    # MLX's CUDA build finds NVIDIA's packages two folders above its own.
    shutil.copytree(staged / "mlx", destination if variant == "cuda13" else destination / "mlx")
    shutil.copy(library, destination)
    return staged / "mlx-build/wheel"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", default="release", help="cargo profile")
    try:
        build(parser.parse_args().profile, native_variant(), IN_CHECKOUT)
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
