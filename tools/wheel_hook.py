"""Makes the wheel carry the provider's library, MLX and the C header."""

import os
import platform
import subprocess
import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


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
            build_data["force_include"]["include"] = "ort_mlx/include"
