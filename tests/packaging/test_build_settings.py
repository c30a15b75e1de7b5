"""What the build says to a wrong Python or a wrong ORT_MLX_PREFIX, and what it takes from a right one."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest

from support.wheels import ROOT

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="builds a Linux library")


def test_an_old_python_gets_one_line_and_leaves_no_environment(tmp_path):
    python = tmp_path / "python3"
    code = "import runpy, sys; sys.version_info = (3, 9, 6); runpy.run_path(sys.argv[1])"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{code}" "$@"\n')
    python.chmod(0o755)
    command = ["make", "--no-print-directory", "build", f"PYTHON={python}", f"VENV={tmp_path}/venv"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    ours = [line for line in (result.stdout + result.stderr).splitlines() if not line.startswith("make")]
    assert result.returncode != 0
    assert len(ours) == 1 and "needs Python 3.11 or later" in ours[0]
    assert not (tmp_path / "venv").exists()


def make_prefix(folder, patch=2):
    (folder / "include/mlx").mkdir(parents=True)
    (folder / "lib").mkdir()
    numbers = {"MAJOR": 0, "MINOR": 32, "PATCH": patch}
    lines = (f"#define MLX_VERSION_{part} {number}\n" for part, number in numbers.items())
    (folder / "include/mlx/version.h").write_text("".join(lines))
    return folder


def stage(root, prefix):
    """Stages MLX with no package index to download from."""
    environment = {**os.environ, "ORT_MLX_PREFIX": str(prefix), "PIP_NO_INDEX": "1"}
    command = [sys.executable, ROOT / "tools/stage_mlx.py", root, "cpu"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_wrong_prefix_is_named_with_the_cause(tmp_path):
    assert "version.h does not exist" in stage(tmp_path / "out", tmp_path).stderr
    prefix = make_prefix(tmp_path / "newer", patch=5)
    assert "libmlx.so does not exist" in stage(tmp_path / "out", prefix).stderr
    (prefix / "lib/libmlx.so").touch()
    assert "ORT_MLX_PREFIX holds MLX 0.32.5" in stage(tmp_path / "out", prefix).stderr


@on_linux
def test_a_library_on_disk_is_staged_with_no_download_and_keeps_its_dependencies(tmp_path):
    prefix = make_prefix(tmp_path / "an MLX é")
    (prefix / "lib/mlx.metallib").write_text("kernels")
    shared = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o"]
    subprocess.run([*shared, prefix / "libneeded.so"], input=b"int needed(void) { return 7; }", check=True)
    tools = next(ROOT.glob("target/*/mlx-build/tools"))
    shutil.copytree(tools, tmp_path / "out/mlx-build/tools")

    for factor in (2, 3):
        source = f"int needed(void); int answer(void) {{ return {factor} * needed(); }}"
        link = [f"-L{prefix}", "-lneeded", "-Wl,-rpath,$ORIGIN/.."]
        subprocess.run([*shared, prefix / "lib/libmlx.so", *link], input=source.encode(), check=True)
        result = stage(tmp_path / "out", prefix)
        assert result.returncode == 0, result.stderr
        staged = shutil.copytree(tmp_path / "out/mlx", tmp_path / f"moved {factor}")
        assert ctypes.CDLL(staged / "libmlx_ort.so").answer() == 7 * factor
        assert (staged / "mlx.metallib").read_text() == "kernels"
