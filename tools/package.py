"""Lays out what every package holds. Run by itself, it writes the archive for hosts without Python.

ORT_MLX_VARIANT chooses MLX's build and ORT_MLX_PROFILE cargo's profile; see docs/building.md.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tomllib
from pathlib import Path

from build_library import ROOT, TARGET, build, chosen_variant

# MLX's own Linux wheels ask for this.
OLDEST_GLIBC = (2, 35)


def chosen_profile() -> str:
    return os.environ.get("ORT_MLX_PROFILE", "release")


def platform_tag(variant: str, folder: Path) -> str:
    """On Linux it names the glibc that the libraries under `folder` need, not this machine's."""
    if variant.startswith("macos"):
        return f"macosx_{variant.removeprefix('macos')}_0_arm64"
    needs = subprocess.check_output(["readelf", "--version-info", *folder.rglob("*.so*")], text=True)
    versions = [(int(major), int(minor)) for major, minor in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", needs)]
    major, minor = max(OLDEST_GLIBC, *versions)
    return f"manylinux_{major}_{minor}_{platform.machine()}"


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


def lay_out(variant: str) -> Path:
    """Builds a folder with `lib` and `include`, and returns it."""
    folder = TARGET / "packages" / variant
    prefix = build(chosen_profile(), variant, folder)
    shutil.copytree(ROOT / "include", folder / "include", dirs_exist_ok=True)
    licenses = {name: list(source.glob("LICENSE*")) for name, source in crate_folders().items()}
    licenses["mlx"] = [*prefix.parent.glob("mlx*.dist-info/licenses/LICENSE*"), *prefix.glob("LICENSE*")]
    for name, files in licenses.items():
        for file in files:
            (folder / "lib/licenses" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / "lib/licenses" / name)
    return folder


def write_archive(destination: Path) -> None:
    variant = chosen_variant()
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    folder = lay_out(variant)
    name = f"ort-mlx-{version}-{variant}-{platform_tag(variant, folder)}"
    destination.mkdir(parents=True, exist_ok=True)
    with tarfile.open(destination / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
        archive.add(folder, name)
        for notice in ("LICENSE", "THIRD_PARTY_NOTICES.md"):
            archive.add(ROOT / notice, f"{name}/{notice}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path, help="folder for the archive")
    write_archive(parser.parse_args().destination)
