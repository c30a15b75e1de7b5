"""Scripts that know nothing of MLX, run plainly and then under `ort-mlx run`.

Each is given its models' files, and leaves its answer in `result`.
"""

import json
import os
import re
import subprocess
import textwrap
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import ort_mlx
from support import zoo

pytestmark = pytest.mark.models

QUIET = {"ANONYMIZED_TELEMETRY": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
BEFORE = """
import json, sys
import numpy as np
FILES = sys.argv[1]
TEXTS = ["The tide turns at six.", "An old fisherman mends his nets by the sea, as he does every evening."]
"""
AFTER = """
kernels = sys.modules["ort_mlx"].counters()["kernels"] if "ort_mlx" in sys.modules else 0
print(json.dumps([np.asarray(result).tolist(), kernels]))
"""

SCRIPTS = {
    "fastembed": """
        from fastembed import TextEmbedding
        model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=FILES + "/onnx")
        result = list(model.embed(TEXTS))
    """,
    "chromadb": """
        import chromadb
        from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2
        ONNXMiniLM_L6_V2.DOWNLOAD_PATH = FILES
        client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
        notes = client.create_collection("notes")
        notes.add(ids=["a", "b"], documents=TEXTS)
        result = notes.query(query_texts=["When is high water?"], n_results=2)["distances"]
    """,
    "sentence-transformers": """
        from sentence_transformers import SentenceTransformer
        result = SentenceTransformer(FILES + "/onnx", backend="onnx").encode(TEXTS)
    """,
    "optimum": """
        from optimum.onnxruntime import ORTModelForCausalLM
        from transformers import AutoTokenizer
        prompt = AutoTokenizer.from_pretrained(FILES)(TEXTS[0], return_tensors="pt")
        result = ORTModelForCausalLM.from_pretrained(FILES).generate(**prompt, max_new_tokens=8)
    """,
    "piper": """
        from piper import PiperVoice, SynthesisConfig
        voice = PiperVoice.load(FILES)
        steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
        result = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(TEXTS[0], steady)])
    """,
    "rapidocr": """
        from PIL import Image, ImageDraw
        from rapidocr import RapidOCR
        page = Image.new("RGB", (640, 480), "white")
        ImageDraw.Draw(page).text((40, 200), "High water at six", "black", font_size=48)
        found = RapidOCR()(np.array(page))
        assert found.txts == ("High water at six",), found.txts
        result = [*found.scores, *found.boxes.flat]
    """,
    "magika": """
        from magika import Magika
        found = Magika().identify_path(__file__)
        assert found.output.label == "python"
        result = [found.score]
    """,
    "onnxruntime-genai": """
        import onnxruntime_genai as og
        og.disable_telemetry_events()
        model = og.Model(FILES)
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=64)
        generator = og.Generator(model, parameters)
        generator.append_tokens(og.Tokenizer(model).encode(TEXTS[1][:-1]))
        for _ in range(8):
            generator.generate_next_token()
        result = generator.get_sequence(0)
    """,
    "silero-vad": """
        import torch
        from silero_vad import load_silero_vad
        model = load_silero_vad(onnx=True)
        frames = torch.arange(5120.0).mul(0.1).sin().reshape(10, 512)
        result = [model(frame, 16000).item() for frame in frames]
    """,
}


def minilm_folder():
    """As chromadb would unpack it from its own host."""

    def link(folder):
        (folder / "onnx").mkdir()
        (folder / "onnx/model.onnx").symlink_to(zoo.minilm())
        for name in ("config", "special_tokens_map", "tokenizer", "tokenizer_config"):
            (folder / f"onnx/{name}.json").symlink_to(zoo.download(zoo.MINILM, f"{name}.json"))
        (folder / "onnx/vocab.txt").symlink_to(zoo.download(zoo.MINILM, "vocab.txt"))

    return zoo.cached("minilm-folder", link)


def piper_voice():
    zoo.download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    return zoo.piper()


# The rest have their models in their packages.
FILES = {
    "fastembed": minilm_folder,
    "chromadb": minilm_folder,
    "sentence-transformers": minilm_folder,
    "optimum": lambda: zoo.smollm2_optimum().parent,
    "piper": piper_voice,
    "onnxruntime-genai": lambda: zoo.smollm2_genai_exact("int4"),
}


@pytest.fixture
def python(tmp_path):
    """Runs a script with the libraries' Python, which sees this package and nothing else of ours."""
    (site := tmp_path / "site").mkdir()
    (site / "ort_mlx").symlink_to(Path(ort_mlx.__file__).parent)
    (site / "ort_mlx.dist-info").mkdir()
    (site / "ort_mlx.dist-info/METADATA").write_text(
        f"Name: ort-mlx\nVersion: {metadata.version('ort-mlx')}\n"
    )

    def python(code, files, *launcher):
        (script := tmp_path / "app.py").write_text(BEFORE + textwrap.dedent(code) + AFTER)
        done = subprocess.run(
            [zoo.tools("libraries", on_top_of="export"), *launcher, script, files],
            env=os.environ | QUIET | {"PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return *json.loads(done.stdout.splitlines()[-1]), done.stderr

    return python


@pytest.mark.parametrize("library", SCRIPTS)
def test_an_unchanged_script_gives_the_cpu_providers_result(python, library):
    files = FILES.get(library, str)()
    want, _, _ = python(SCRIPTS[library], files)
    got, kernels, log = python(SCRIPTS[library], files, "-m", "ort_mlx.cli", "run")
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)
    models = re.findall(r"^ort-mlx: .* on MLX \((\d+)%\), [1-9]\d* runs?$", log, re.M)
    print(*re.findall(r"^ort-mlx: .*", log, re.M), f"{kernels} kernels", sep="\n")
    assert "without MLX" not in log
    if library == "silero-vad":
        assert (kernels, models) == (0, ["0"])
    else:
        assert kernels > 0 and models and min(map(int, models)) >= 95


def test_genai_with_a_config_an_earlier_import_and_a_failure(python):
    code = """
        import os, warnings
        import onnxruntime_genai as og
        from onnxruntime_genai import Config, Model
        import ort_mlx

        def claims(source):
            before = ort_mlx.counters()["claimed_nodes"]
            Model(source)
            return ort_mlx.counters()["claimed_nodes"] > before

        og.disable_telemetry_events()
        older = Config(FILES)
        with ort_mlx.enabled():
            newer = Config(FILES)
            newer.clear_providers()
            result = [claims(older), claims(newer)]
            os.environ["ONNXRUNTIME_EP_MLX_DEVICE"] = "abacus"
            result.append(claims(newer))
            del os.environ["ONNXRUNTIME_EP_MLX_DEVICE"]
        result += [claims(older), claims(newer)]
    """
    result, _, log = python(code, zoo.smollm2_genai("int4"))
    assert result == [True, True, False, False, False]
    assert log.count("was loaded without MLX: device") == 1
