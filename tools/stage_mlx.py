"""Lays out one of MLX's builds for build.rs and the packages.

It comes from PyPI, or from the folder that ORT_MLX_PREFIX names. Under ROOT this writes `mlx/` (the
libraries that ship beside the provider) and `mlx-build/` (build tools, and `prefix`, a link to MLX's
folder). The loader keeps one library per name, so the shipped libraries get private names: that lets
the provider share a process with any version of Python's `mlx`.
"""

import argparse
import importlib
import os
import re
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
    """Fills `target` with pip, unless an earlier call did so with the same requirements."""
    stamp = target / "requirements.stamp"
    wanted = "\n".join(requirements)
    if stamp.is_file() and stamp.read_text() == wanted:
        return
    shutil.rmtree(target, ignore_errors=True)
    # pip hides itself from the builds that it starts, so this needs its own.
    venv.create(work / "venv", clear=True, with_pip=True, symlinks=True)
    pip = (work / "venv/bin/python", "-I", "-m", "pip", "--quiet", "--disable-pip-version-check")
    run(*pip, "install", "--no-compile", "--only-binary=:all:", "--target", target, *requirements)
    stamp.write_text(wanted)


def macho_tools(work: Path) -> ModuleType:
    """Renames and ad-hoc signs macOS libraries, on any host."""
    install(work, work / "macho", "repairwheel==0.8.0")
    sys.path.insert(0, str(work / "macho"))
    return importlib.import_module("repairwheel.macos.machotools")


def library_in(prefix: Path, variant: str) -> Path:
    return prefix / "lib" / ("libmlx.dylib" if variant.startswith("macos") else "libmlx.so")


def prefix_on_disk(variant: str) -> Path | None:
    """The folder that ORT_MLX_PREFIX names, once it is sure to hold the right MLX."""
    named = os.environ.get("ORT_MLX_PREFIX")
    if not named:
        return None
    prefix = Path(named).resolve()
    header = prefix / "include/mlx/version.h"
    for file in (header, library_in(prefix, variant)):
        if not file.is_file():
            sys.exit(f"ORT_MLX_PREFIX must name a folder where MLX is installed, but {file} does not exist")
    version = ".".join(re.findall(r"#define MLX_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text()))
    if version != MLX_VERSION:
        sys.exit(f"ORT_MLX_PREFIX holds MLX {version}, but the provider needs exactly {MLX_VERSION}")
    return prefix


def stage_linux(work: Path, prefix: Path, libraries: Path, is_on_disk: bool) -> None:
    install(work, work / "tools", "patchelf>=0.18")
    patchelf = work / "tools/bin/patchelf"
    library = Path(shutil.copy(prefix / "lib/libmlx.so", libraries / "libmlx_ort.so"))
    library.chmod(0o755)
    search_path = ["$ORIGIN"]
    for entry in subprocess.check_output([patchelf, "--print-rpath", library], text=True).strip().split(":"):
        folder = Path(entry.replace("$ORIGIN", str(prefix / "lib"))).resolve()
        if folder.suffix == ".libs":
            # This is where a wheel keeps the libraries that it bundles.
            shutil.copytree(folder, libraries, dirs_exist_ok=True)
        elif entry.startswith("$ORIGIN/../../nvidia/"):
            search_path += [entry, str(folder)] if is_on_disk else [entry]
        elif entry and is_on_disk:
            search_path.append(str(folder))
    # The wheel's BLAS is the slow reference one, and the provider defines the new name.
    renames = work / "renames.txt"
    renames.write_text("cblas_sgemm ort_mlx_sgemm\n")
    run(patchelf, "--rename-dynamic-symbols", renames, library)
    run(patchelf, "--set-soname", library.name, library)
    run(patchelf, "--force-rpath", "--set-rpath", ":".join(search_path), library)


def stage_macos(work: Path, prefix: Path, libraries: Path) -> None:
    macho = macho_tools(work)
    library = str(shutil.copy(prefix / "lib/libmlx.dylib", libraries / "libmlx_ort.dylib"))
    macho.set_install_id(library, "@rpath/libmlx_ort.dylib")
    # Every wheel ships this library, but only the one for macOS 26 loads it.
    if b"@rpath/libjaccl.dylib" in Path(library).read_bytes():
        jaccl = str(shutil.copy(prefix / "lib/libjaccl.dylib", libraries / "libjaccl_ort.dylib"))
        macho.set_install_id(jaccl, "@rpath/libjaccl_ort.dylib")
        macho.set_install_name(library, "@rpath/libjaccl.dylib", "@loader_path/libjaccl_ort.dylib")


def stage(root: Path, variant: str, libclang: bool = False) -> None:
    work = root / "mlx-build"
    libraries = root / "mlx"
    if libclang:
        install(work, work / "libclang", "libclang==18.1.1")
    on_disk = prefix_on_disk(variant)
    if on_disk is None:
        install(work, work / "wheel", "--no-deps", *VARIANTS[variant])
    prefix = on_disk or (work / "wheel/mlx").resolve()

    stamp = work / "stamp"
    source = library_in(prefix, variant)
    recipe = Path(__file__).read_bytes() + os.fsencode(f"{source} {source.stat().st_mtime_ns}")
    if libraries.is_dir() and stamp.is_file() and stamp.read_bytes() == recipe:
        return
    stamp.unlink(missing_ok=True)
    shutil.rmtree(libraries, ignore_errors=True)
    libraries.mkdir(parents=True)
    work.mkdir(exist_ok=True)
    (work / "prefix").unlink(missing_ok=True)
    (work / "prefix").symlink_to(prefix)
    # MLX looks for its Metal kernels beside its own library.
    for kernels in prefix.glob("lib/*.metallib"):
        shutil.copy(kernels, libraries)
    if variant.startswith("macos"):
        stage_macos(work, prefix, libraries)
    else:
        stage_linux(work, prefix, libraries, is_on_disk=on_disk is not None)
    stamp.write_bytes(recipe)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--libclang", action="store_true", help="also fetch libclang, for bindgen")
    stage(**vars(parser.parse_args()))
