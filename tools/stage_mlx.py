"""Fetches one of MLX's builds, and lays it out for build.rs and the packages.

Under ROOT it writes `mlx/` (the libraries that ship beside the provider) and `mlx-build/`
(headers and build tools). The loader keeps one library per name, so the shipped libraries get
private names: that lets the provider share a process with any version of Python's `mlx`.
"""

import argparse
import importlib
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from types import ModuleType

# mlx-c 0.7.0 compiles against this version only.
MLX_VERSION = "0.32.2"
# Each variant's MLX package on PyPI, with the arguments that make pip choose its wheel.
VARIANTS = {
    "cpu": [f"mlx-cpu=={MLX_VERSION}"],
    "cuda13": [f"mlx-cuda-13=={MLX_VERSION}"],
    "macos14": [f"mlx-metal=={MLX_VERSION}", "--platform=macosx_14_0_arm64"],
    "macos26": [f"mlx-metal=={MLX_VERSION}", "--platform=macosx_26_0_arm64"],
}


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def install(work: Path, target: Path, *requirements: str) -> None:
    # pip hides itself from the builds that it starts, so this needs its own.
    if not (work / "venv").exists():
        venv.create(work / "venv", with_pip=True, symlinks=True)
    pip = (work / "venv/bin/python", "-I", "-m", "pip", "--quiet", "--disable-pip-version-check")
    run(*pip, "install", "--no-compile", "--only-binary=:all:", "--target", target, *requirements)


def macho_tools(work: Path) -> ModuleType:
    """Renames and ad-hoc signs macOS libraries, on any host."""
    install(work, work / "macho", "repairwheel==0.8.0")
    sys.path.insert(0, str(work / "macho"))
    return importlib.import_module("repairwheel.macos.machotools")


def stage_linux(work: Path, wheel: Path, libraries: Path) -> None:
    install(work, work / "tools", "patchelf>=0.18")
    for dependency in wheel.glob("mlx_*.libs/*"):
        shutil.copy(dependency, libraries)
    library = Path(shutil.copy(wheel / "mlx/lib/libmlx.so", libraries / "libmlx_ort.so"))
    # The wheel's BLAS is the slow reference one; src/mlx/cpu/sgemm.rs defines the new name.
    renames = work / "renames.txt"
    renames.write_text("cblas_sgemm ort_mlx_sgemm\n")
    patchelf = work / "tools/bin/patchelf"
    paths = subprocess.check_output([patchelf, "--print-rpath", library], text=True).strip().split(":")
    nvidia = [path for path in paths if path.startswith("$ORIGIN/../../nvidia/")]
    run(patchelf, "--rename-dynamic-symbols", renames, library)
    run(patchelf, "--set-soname", library.name, library)
    run(patchelf, "--force-rpath", "--set-rpath", ":".join(["$ORIGIN", *nvidia]), library)


def stage_macos(work: Path, wheel: Path, libraries: Path, links_jaccl: bool) -> None:
    macho = macho_tools(work)
    # MLX looks for its kernels beside its own library.
    shutil.copy(wheel / "mlx/lib/mlx.metallib", libraries)
    library = str(shutil.copy(wheel / "mlx/lib/libmlx.dylib", libraries / "libmlx_ort.dylib"))
    macho.set_install_id(library, "@rpath/libmlx_ort.dylib")
    if links_jaccl:
        jaccl = str(shutil.copy(wheel / "mlx/lib/libjaccl.dylib", libraries / "libjaccl_ort.dylib"))
        macho.set_install_id(jaccl, "@rpath/libjaccl_ort.dylib")
        macho.set_install_name(library, "@rpath/libjaccl.dylib", "@loader_path/libjaccl_ort.dylib")


def stage(root: Path, variant: str, libclang: bool = False) -> None:
    work, libraries = root / "mlx-build", root / "mlx"
    stamp, recipe = work / "stamp", Path(__file__).read_bytes()
    if libraries.is_dir() and stamp.is_file() and stamp.read_bytes() == recipe:
        return
    for folder in (work, libraries):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    install(work, work / "wheel", "--no-deps", *VARIANTS[variant])
    if libclang:
        install(work, work / "libclang", "libclang==18.1.1")
    if variant.startswith("macos"):
        stage_macos(work, work / "wheel", libraries, links_jaccl=variant == "macos26")
    else:
        stage_linux(work, work / "wheel", libraries)
    stamp.write_bytes(recipe)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--libclang", action="store_true", help="also fetch libclang, for bindgen")
    stage(**vars(parser.parse_args()))
