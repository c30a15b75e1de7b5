"""The provider inside a C program, which unlike Python can exit while its threads run sessions."""

import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_mlx
from support.harness import i64, parse

pytestmark = pytest.mark.host

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    runtime = next((Path(ort.__file__).parent / "capi").glob("libonnxruntime.so.*"))
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    includes = [f"-I{HERE.parents[1] / 'include'}", f"-I{os.environ['ORT_INCLUDE_DIR']}"]
    link = [runtime, f"-Wl,-rpath,{folder}", "-pthread"]
    subprocess.run(
        ["cc", "-Wall", "-Werror", *includes, HERE / "host.c", *link, "-o", folder / "host"], check=True
    )
    graph = "g (float[N, 64] x) => (float[M, 4096] y) { h = MatMul(x, w) g = Gelu(h) y = Reshape(g, rows) }"
    onnx.save(parse(graph, w=np.ones((64, 64), np.float32), rows=i64([-1, 4096])), folder / "model.onnx")
    return [folder / "host", ort_mlx.get_library_path(), folder / "model.onnx"]


def test_a_hundred_exits_under_load_end_with_status_zero(host):
    statuses = [subprocess.run([*host, str(1 + 300 * index)], timeout=60).returncode for index in range(100)]
    assert statuses == [0] * 100


def test_loading_running_and_unloading_is_clean_under_valgrind(host, tmp_path):
    report = tmp_path / "report.xml"
    options = ["--xml=yes", f"--xml-file={report}", "--leak-check=full", "--show-leak-kinds=definite"]
    subprocess.run(["valgrind", *options, "--num-callers=40", *host, "0"], check=True, timeout=600)

    def is_ours(error):
        # The system's loader has findings of its own, whichever library asks it to load.
        objects = [obj.text for obj in error.iter("obj")]
        return any("mlx" in Path(name).name for name in objects) and not any(
            "/ld-" in name for name in objects
        )

    ours = [error for error in ElementTree.parse(report).iter("error") if is_ours(error)]
    assert [[part.text for part in error.iter() if part.tag in ("kind", "fn")] for error in ours] == []
