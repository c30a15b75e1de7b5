"""The commands take whatever ONNX Runtime takes."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_mlx._messages import model_label
from ort_mlx.cli import bfloat16
from support.harness import parse, rand

INT4 = """g (float[N, 64] x) => (float[] y) {
    p = com.microsoft.MatMulNBits<K = 64, N = 32, bits = 4, block_size = 32, accuracy_level = 4>(x, b, s)
    y = Tanh(p) }"""


def int4():
    weights = np.random.default_rng(0).integers(0, 256, (32, 2, 16), np.uint8)
    return parse(INT4, b=weights, s=rand(32, 2) / 30)


@pytest.fixture
def cached(folder):
    """A model as Hugging Face's cache keeps it: each file a link to a blob."""
    repository = folder / "models--someone--tiny"
    snapshot = repository / "snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    onnx.save(int4(), snapshot / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for blob, file in enumerate(list(snapshot.iterdir())):
        file.rename(repository / f"blobs/{blob}")
        file.symlink_to(f"../../../blobs/{blob}")
    return snapshot / "model.onnx"


def test_a_model_in_hugging_faces_cache(command, cached):
    (output,) = command("check", cached, "--json")["outputs"]
    # Only at its default level does the CPU provider round the activations.
    assert output["error"] < 1e-4 < output["default_level"]["error"]
    assert command("profile", cached, "--json")["sum"]["nodes"] == 2
    assert model_label(cached) == "someone/tiny/onnx/model.onnx"


def test_data_that_onnx_runtime_would_not_follow_a_link_to_stays_refused(command, cached, folder):
    (cached.parent / "data").resolve().rename(folder / "elsewhere")
    (cached.parent / "data").unlink()
    (cached.parent / "data").symlink_to(folder / "elsewhere")
    assert "cannot load the model" in command("check", cached, status=2)


def test_an_ort_file(command, save, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path := folder / "model.ort")
    ort.InferenceSession(save(int4()), options, providers=["CPUExecutionProvider"])
    for name in ("explain", "check"):
        report = command(name, path, "--json")
        assert (report["nodes_on_mlx"], report["nodes_elsewhere"]) == (2, 0)
    path.write_bytes(b"not a model")
    assert "as an .ort model" in command("check", path, status=2)


def test_a_genai_folder(command, save, folder):
    config = folder / "genai_config.json"
    config.write_text(json.dumps({"model": {"decoder": {"filename": save(int4()).name}}}))
    assert command("check", folder, "--json")["nodes_on_mlx"] == 2
    config.write_text("{}")
    assert "cannot find the decoder" in command("check", folder, status=2)


def test_bfloat16_inputs_and_outputs(command, save, folder):
    path = save(
        parse("g (bfloat16[N] x) => (bfloat16[N] y) { a = Cast<to = 1>(x) b = Exp(a) y = Cast<to = 16>(b) }")
    )
    report = command("check", path, "--json")
    assert report["inputs"][0]["dtype"] == "bfloat16" and report["outputs"][0]["cosine"] > 0.999
    for dtype in (bfloat16.DTYPE, np.float32):
        np.savez(folder / "inputs.npz", x=rand(3).astype(dtype))
        assert command("check", path, "--inputs", folder / "inputs.npz", "--json")["inputs"][0]["shape"] == [
            3
        ]
    # The CPU provider has no kernel for this.
    path = save(parse("g (bfloat16[N, N] x) => (bfloat16[] y) { p = MatMul(x, x) y = Tanh(p) }"))
    report = command("profile", path, "--json")
    assert (report["sum"]["nodes"], report["sum"]["cpu_seconds"]) == (2, None)
