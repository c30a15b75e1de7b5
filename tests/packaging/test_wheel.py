"""The built wheel in a new environment, away from the checkout, beside another version of MLX."""

import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

pytestmark = pytest.mark.package

OURS = """
import numpy as np, onnxruntime as ort, ort_mlx
assert sys.prefix in ort_mlx.get_library_path()
options = ort.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
ort_mlx.append_to_session_options(options)
ids = np.arange(1000, 1040).reshape(2, 20)
feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
got = ort.InferenceSession(sys.argv[1], options, enable_fallback=False).run(None, feed)[0]
want = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"]).run(None, feed)[0]
np.testing.assert_allclose(got, want, atol=1e-4)
"""
THEIRS = """
import mlx.core as mx
assert mx.__version__ == "0.32.5"
assert (mx.ones((64, 64)) @ mx.ones((64, 64))).sum().item() == 64**3
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("an environment é")
    venv.create(folder, with_pip=True, symlinks=True)
    (wheel,) = (Path(__file__).parents[2] / "dist").glob("*.whl")
    mlx = "mlx==0.32.5" if sys.platform == "darwin" else "mlx[cpu]==0.32.5"
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", f"{wheel}[tools]", mlx], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize(
    "parts", [[OURS], [THEIRS, OURS, THEIRS], [OURS, THEIRS, OURS]], ids=["alone", "after", "before"]
)
def test_the_wheel_runs_minilm(python, parts):
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    subprocess.run([python, "-I", "-c", "import sys" + "".join(parts), model], check=True, cwd=python.parent)


def test_the_command_is_installed_with_all_that_it_needs(python):
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    plot = python.parent / "a plan é.png"
    for arguments in (["explain", model, "--plot", plot], ["check", model], ["bench", model, "--runs", "3"]):
        subprocess.run([python.with_name("ort-mlx"), *arguments], check=True, cwd=python.parent)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wheels name a glibc")
def test_the_tag_names_the_glibc_that_the_libraries_need(python):
    (wheel,) = (Path(__file__).parents[2] / "dist").glob("*.whl")
    libraries = python.parents[1].glob("lib/*/site-packages/ort_mlx/lib/**/*.so*")
    needs = subprocess.check_output(["objdump", "--private-headers", *libraries], text=True)
    newest = max(int(minor) for minor in re.findall(r"0x\w+ 0x\w+ \d+ GLIBC_2\.(\d+)", needs))
    assert f"-manylinux_2_{max(newest, 35)}_" in wheel.name
