"""Fetches MLX and the tools to bind it, and lays them out for build.rs.

Under ROOT it writes `mlx/` (the libraries that ship beside the provider) and `mlx-build/`
(headers and build tools). The loader keeps one library per name, so the shipped libraries get
private names: that lets the provider share a process with any version of Python's `mlx`.
"""

import argparse
import shutil
import subprocess
import sys
import venv
from pathlib import Path

# mlx-c 0.7.0 compiles against this version only.
MLX_VERSION = "0.32.2"
LINUX_TOOLS = ["libclang==18.1.1", "patchelf>=0.18"]


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def install(work: Path, target: Path, *requirements: str) -> None:
    pip = [work / "venv/bin/python", "-I", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    run(*pip, "install", "--no-deps", "--only-binary=:all:", "--target", target, *requirements)


def stage_linux(work: Path, wheel: Path, libraries: Path) -> None:
    install(work, wheel, f"mlx-cpu=={MLX_VERSION}")
    install(work, work / "tools", *LINUX_TOOLS)
    for dependency in wheel.glob("mlx_*.libs/*"):
        shutil.copy(dependency, libraries)
    library = Path(shutil.copy(wheel / "mlx/lib/libmlx.so", libraries / "libmlx_ort.so"))
    # The wheel's BLAS is the slow reference one; src/mlx/cpu/sgemm.rs defines the new name.
    renames = work / "renames.txt"
    renames.write_text("cblas_sgemm ort_mlx_sgemm\n")
    patchelf = work / "tools/bin/patchelf"
    run(patchelf, "--rename-dynamic-symbols", renames, library)
    run(patchelf, "--set-soname", library.name, library)
    run(patchelf, "--force-rpath", "--set-rpath", "$ORIGIN", library)


def stage_macos(work: Path, wheel: Path, libraries: Path) -> None:
    install(work, wheel, f"mlx-metal=={MLX_VERSION}")
    # MLX looks for its kernels beside its own library.
    shutil.copy(wheel / "mlx/lib/mlx.metallib", libraries)
    jaccl = ["@rpath/libjaccl.dylib", "@loader_path/libjaccl_ort.dylib"]
    for stem in ("libmlx", "libjaccl"):
        library = libraries / f"{stem}_ort.dylib"
        shutil.copy(wheel / f"mlx/lib/{stem}.dylib", library)
        run("install_name_tool", "-id", f"@rpath/{library.name}", "-change", *jaccl, library)
        run("codesign", "--force", "--sign", "-", library)


def main() -> None:
    stages = {"linux": stage_linux, "macos": stage_macos}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("system", choices=stages)
    args = parser.parse_args()
    work, libraries = args.root / "mlx-build", args.root / "mlx"

    stamp, recipe = work / "stamp", Path(__file__).read_bytes()
    if libraries.is_dir() and stamp.is_file() and stamp.read_bytes() == recipe:
        return
    for folder in (work, libraries):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    # pip hides itself from the builds that it starts, so this needs its own.
    venv.create(work / "venv", with_pip=True, symlinks=True)
    stages[args.system](work, work / "wheel", libraries)
    stamp.write_bytes(recipe)


if __name__ == "__main__":
    main()
