"""Makes the wheel carry the provider's library, MLX and the C header."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatchling loads this file by its path.
sys.path.insert(0, str(Path(__file__).parent))

from build_library import NVIDIA_PACKAGES, PACKAGE, build_in_checkout, chosen_variant
from package import chosen_profile, lay_out, platform_tag


class LibraryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        variant = chosen_variant()
        if version == "editable":
            folder = PACKAGE
            build_in_checkout(chosen_profile(), variant)
        else:
            folder = lay_out(variant)
            build_data["force_include"][str(folder)] = "ort_mlx"
            if variant == "cuda13":
                build_data["dependencies"] = NVIDIA_PACKAGES
        build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(variant, folder)}")
