"""Builds the provider with cargo and puts it, with MLX, inside the Python package."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DESTINATION = ROOT / "python/ort_mlx/lib"


def build(profile: str) -> None:
    command = ["cargo", "build", "--locked", "--profile", profile, "--message-format=json-render-diagnostics"]
    environment = {"PYTHON": sys.executable, **os.environ}
    output = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE).stdout
    artifacts = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    library = next(
        Path(name) for name in artifacts if Path(name).stem == "libonnxruntime_mlx_ep" and "rlib" not in name
    )
    # Removing first leaves a process that has the old files mapped unharmed.
    shutil.rmtree(DESTINATION, ignore_errors=True)
    shutil.copytree(library.parent / "mlx", DESTINATION / "mlx")
    shutil.copy(library, DESTINATION)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", default="release", help="cargo profile")
    try:
        build(parser.parse_args().profile)
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
