"""Builds the provider with cargo and puts it, with MLX, inside the Python package.

ORT_MLX_VARIANT chooses MLX's build, and ORT_MLX_PREFIX names one on disk; see docs/building.md.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import macos_toolchain
from stage_mlx import VARIANTS, install, prefix_on_disk, stage

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "target"
PACKAGE = ROOT / "python/ort_mlx"
# build.rs links against these. The other variant of each system defines the same symbols.
LINKED_VARIANTS = ("cpu", "macos14")
# MLX's own wheel leaves out nvidia-cuda-crt, whose headers its quantized kernels include.
NVIDIA_PACKAGES = [
    "nvidia-cublas==13.*",
    "nvidia-cuda-crt==13.*",
    "nvidia-cuda-nvrtc==13.*",
    "nvidia-cuda-runtime==13.*",
    "nvidia-cudnn-cu13==9.*",
    "nvidia-cufft==12.*",
    "nvidia-nccl-cu13",
]
# MLX compiles CUDA kernels at run time, with these from `include` beside its library's folder.
CUDA_HEADERS = ("cccl", "cute", "cutlass")


def native_variant() -> str:
    if sys.platform != "darwin":
        return "cpu"
    version = [int(part) for part in platform.mac_ver()[0].split(".")]
    return "macos26" if version >= [26, 2] else "macos14"


def chosen_variant() -> str:
    variant = os.environ.get("ORT_MLX_VARIANT") or native_variant()
    possible = [name for name in VARIANTS if sys.platform != "darwin" or name.startswith("macos")]
    if variant not in possible:
        sys.exit(f"ORT_MLX_VARIANT is {variant!r}, but this system can build {', '.join(possible)}")
    return variant


def is_cross_built(variant: str) -> bool:
    return variant.startswith("macos") and sys.platform != "darwin"


def compile_library(profile: str, variant: str) -> Path:
    environment = {"PYTHON": sys.executable, **os.environ}
    if not environment.get("ORT_MLX_PREFIX"):
        # Cargo would take an empty one for a change, and build everything again.
        environment.pop("ORT_MLX_PREFIX", None)
    if is_cross_built(variant):
        environment |= macos_toolchain.environment(TARGET / "macos-toolchain")
        environment["CARGO_TARGET_DIR"] = str(TARGET / "macos")
    command = ["cargo", "build", "--locked", "--profile", profile, "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE).stdout
    artifacts = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    return next(
        Path(name) for name in artifacts if Path(name).stem == "libonnxruntime_mlx_ep" and "rlib" not in name
    )


def build(profile: str, variant: str, folder: Path) -> Path:
    """Puts the provider and MLX in `lib` and `include` under `folder`. Returns MLX's own folder."""
    # This reports a wrong setting in one line, where cargo would bury it.
    on_disk = prefix_on_disk(variant)
    library = compile_library(profile, variant)
    staged = library.parent
    if on_disk is None and variant not in LINKED_VARIANTS:
        staged = TARGET / "variants" / variant
        stage(staged, variant)
    prefix = (staged / "mlx-build/prefix").resolve()
    # Removing first leaves a process that has the old files mapped unharmed.
    for name in ("lib", "include"):
        shutil.rmtree(folder / name, ignore_errors=True)
    if variant == "cuda13":
        # MLX's CUDA build finds NVIDIA's packages two folders above its own.
        shutil.copytree(staged / "mlx", folder / "lib")
        for name in CUDA_HEADERS:
            shutil.copytree(prefix / "include" / name, folder / "include" / name)
    else:
        shutil.copytree(staged / "mlx", folder / "lib/mlx")
    shutil.copy(library, folder / "lib")
    return prefix


def build_in_checkout(profile: str, variant: str) -> None:
    if is_cross_built(variant):
        sys.exit(f"ORT_MLX_VARIANT is {variant!r}, which this system can package but cannot run")
    prefix = build(profile, variant, PACKAGE)
    nvidia = PACKAGE.parent / "nvidia"
    nvidia.unlink(missing_ok=True)
    if variant != "cuda13":
        return
    packages = prefix.parent
    if prefix_on_disk(variant) is None:
        packages = TARGET / "variants/cuda13/nvidia-packages"
        install(packages.parent, packages, *NVIDIA_PACKAGES)
    nvidia.symlink_to(packages / "nvidia")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", default="release", help="cargo profile")
    try:
        build_in_checkout(parser.parse_args().profile, chosen_variant())
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
