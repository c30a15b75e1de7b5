"""Lays out what every package holds. Run by itself, it writes the archive for hosts without Python.

ORT_MLX_VARIANT chooses MLX's build and ORT_MLX_PROFILE cargo's profile; see docs/building.md.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tomllib
from importlib.metadata import Distribution
from pathlib import Path

from build_library import ROOT, TARGET, build, native_variant
from stage_mlx import VARIANTS


def chosen_profile() -> str:
    return os.environ.get("ORT_MLX_PROFILE", "release")


def chosen_variant() -> str:
    variant = os.environ.get("ORT_MLX_VARIANT") or native_variant()
    possible = [name for name in VARIANTS if sys.platform != "darwin" or name.startswith("macos")]
    if variant not in possible:
        sys.exit(f"ORT_MLX_VARIANT is {variant!r}, but this system can build {', '.join(possible)}")
    return variant


def platform_tag(variant: str) -> str:
    if variant.startswith("macos"):
        return f"macosx_{variant.removeprefix('macos')}_0_arm64"
    return f"manylinux_{platform.libc_ver()[1].replace('.', '_')}_{platform.machine()}"


def crate_folders() -> dict[str, Path]:
    """The sources of mlx-c and of every crate compiled in on any system."""

    def cargo(*arguments: str) -> str:
        return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=ROOT, text=True)

    targets = ["--target=x86_64-unknown-linux-gnu", "--target=aarch64-apple-darwin"]
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", *targets)
    linked = {line.split()[0] for line in tree.splitlines() if line} - {"ort-mlx"}
    packages = json.loads(cargo("metadata", "--format-version=1"))["packages"]
    crates = {package["name"]: Path(package["manifest_path"]).parent for package in packages}
    return {name: crates[name] for name in linked} | {"mlx-c": crates["mlx-sys"] / "src/mlx-c"}


def lay_out(variant: str) -> tuple[Path, list[str]]:
    """Builds a folder with `lib` and `include`. Returns it, and the Python packages that MLX needs."""
    folder = TARGET / "packages" / variant
    shutil.rmtree(folder, ignore_errors=True)
    wheel = build(chosen_profile(), variant, folder / "lib")
    shutil.copytree(ROOT / "include", folder / "include")
    if variant == "cuda13":
        # MLX compiles kernels at run time, with headers from `include` beside its library's folder.
        for name in ("cccl", "cute", "cutlass"):
            shutil.copytree(wheel / "mlx/include" / name, folder / "include" / name)

    (information,) = wheel.glob("*.dist-info")
    for name, source in (crate_folders() | {"mlx": information / "licenses"}).items():
        for file in source.glob("LICENSE*"):
            (folder / "lib/licenses" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / "lib/licenses" / name)
    return folder, Distribution.at(information).requires or []


def write_archive(destination: Path) -> None:
    variant = chosen_variant()
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    name = f"ort-mlx-{version}-{variant}-{platform_tag(variant)}"
    folder, _ = lay_out(variant)
    destination.mkdir(parents=True, exist_ok=True)
    with tarfile.open(destination / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
        archive.add(folder, name)
        for notice in ("LICENSE", "THIRD_PARTY_NOTICES.md"):
            archive.add(ROOT / notice, f"{name}/{notice}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path, help="folder for the archive")
    write_archive(parser.parse_args().destination)
