"""Makes the wheel carry the provider's library, MLX and the C header."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatchling loads this file by its path.
sys.path.insert(0, str(Path(__file__).parent))

from build_library import IN_CHECKOUT, build, native_variant
from package import chosen_profile, chosen_variant, lay_out, platform_tag


class LibraryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            variant = native_variant()
            build(chosen_profile(), variant, IN_CHECKOUT)
        else:
            variant = chosen_variant()
            folder, build_data["dependencies"] = lay_out(variant)
            build_data["force_include"][str(folder)] = "ort_mlx"
        build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(variant)}")
