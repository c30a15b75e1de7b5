"""The C and Rust examples, on the unpacked archive and ONNX Runtime's library from PyPI."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download

from support.wheels import ROOT

pytestmark = pytest.mark.examples

MACOS = sys.platform == "darwin"
PROVIDER = "lib/libonnxruntime_mlx_ep" + (".dylib" if MACOS else ".so")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("an archive é")
    (file,) = (ROOT / "dist").glob("*.tar.gz")
    with tarfile.open(file) as contents:
        contents.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top


@pytest.fixture(scope="module")
def runtime():
    (library,) = (Path(ort.__file__).parent / "capi").glob("libonnxruntime.*.*")
    return library


@pytest.fixture(scope="module")
def model():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def printed(*command):
    lines = subprocess.check_output(command, text=True).splitlines()
    return dict(line.split(": ") for line in lines)


def test_the_archive_carries_its_notices(archive):
    for name in (
        "LICENSE",
        "THIRD_PARTY_NOTICES.md",
        "lib/licenses/mlx/LICENSE",
        "lib/licenses/mlx-c/LICENSE",
    ):
        assert "MIT" in (archive / name).read_text()


def test_c_sets_budgets_and_reads_statistics(archive, runtime, model, tmp_path):
    (tmp_path / ("libonnxruntime.1.dylib" if MACOS else "libonnxruntime.so.1")).symlink_to(runtime)
    (tmp_path / runtime.name).symlink_to(runtime)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-o", tmp_path / "embed"]
    flags += ["-I", archive / "include", "-isystem", os.environ["ORT_INCLUDE_DIR"]]
    flags += [runtime, archive / PROVIDER, f"-Wl,-rpath,{tmp_path}", f"-Wl,-rpath,{archive}/lib"]
    subprocess.run(["cc", ROOT / "examples/c/embed.c", *flags], check=True)
    report = printed(tmp_path / "embed", archive / PROVIDER, model)

    ids = np.array([[101, 7592, 2088, 102]])
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    want = ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feed)[0]
    np.testing.assert_allclose(np.array(report["first values"].split(), float), want[0, 0, :3], atol=1e-4)
    assert (int(report["memory limit"]), int(report["cache limit"])) == (256 << 20, 32 << 20)
    weights = Path(model).stat().st_size
    assert 0.9 * weights < int(report["active bytes"]) <= int(report["peak bytes"]) <= 256 << 20
    assert int(report["cache bytes"]) <= 32 << 20


def test_rust_gives_the_cpu_providers_answer(archive, runtime, model, monkeypatch, capfd):
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_VERBOSE", "1")
    project = ["--manifest-path", ROOT / "examples/rust/Cargo.toml", "--target-dir", ROOT / "target/example"]
    report = printed("cargo", "run", "--locked", *project, "--", runtime, archive / PROVIDER, model)
    assert int(report["values"]) == 4 * 384
    # One of its two sessions is on MLX, and the other's sums run in another order.
    assert capfd.readouterr().err.count("] claimed ") == 1
    assert 0 < float(report["difference from the CPU provider"]) < 1e-4
