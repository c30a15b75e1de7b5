"""Makes the wheel carry the provider's library, MLX and the C header."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def licence_files(root: str) -> dict[str, str]:
    """The licence texts of MLX, mlx-c and every crate compiled in, with their places in the wheel."""

    def cargo(*arguments: str) -> str:
        return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=root, text=True)

    linked = {
        line.split()[0]
        for line in cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none").splitlines()
    }
    metadata = json.loads(cargo("metadata", "--format-version=1"))
    crates = {package["name"]: Path(package["manifest_path"]).parent for package in metadata["packages"]}
    folders = {name: crates[name] for name in linked - {"ort-mlx"}}
    folders["mlx-c"] = crates["mlx-sys"] / "src/mlx-c"
    folders["mlx"] = next(Path(metadata["target_directory"]).glob("*/mlx-build/wheel/*.dist-info/licenses"))
    return {
        str(file): f"ort_mlx/lib/licenses/{name}/{file.name}"
        for name, folder in folders.items()
        for file in folder.glob("LICENSE*")
    }


class LibraryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        profile = os.environ.get("ORT_MLX_PROFILE", "release")
        subprocess.run([sys.executable, "tools/build_library.py", profile], cwd=self.root, check=True)
        if sys.platform == "darwin":
            system = "macosx_" + platform.mac_ver()[0].split(".")[0] + "_0"
        else:
            system = "manylinux_" + platform.libc_ver()[1].replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{system}_{platform.machine()}")
        build_data["artifacts"].append("/python/ort_mlx/lib")
        if version != "editable":
            build_data["force_include"].update({"include": "ort_mlx/include", **licence_files(self.root)})
