"""The manual's Python samples run, and its tables follow the code."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from ort_mlx.cli import _parser
from support import zoo
from support.harness import in_new_process

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# What a sample may take for granted, beside the harness and MiniLM as model.onnx.
PRELUDE = """
import re
import onnxruntime
feed = tokens(1, 8)
os.chdir(os.environ["FOLDER"])
for sample in json.loads(os.environ["SAMPLES"]):
    exec(sample, names := dict(globals()))
    for name in re.findall(r"^def (test_.*)[(]device[)]", sample, re.M):
        names[name]("cpu")
"""


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def needs_genai(page):
    return any("onnxruntime_genai" in sample for sample in samples(page))


def case(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.models] if needs_genai(page) else [])


@pytest.mark.parametrize("page", [case(page) for page in PAGES if samples(page)])
def test_the_python_samples_run(page, tmp_path):
    if needs_genai(page):
        (tmp_path / "smollm2").symlink_to(zoo.smollm2_genai("int4"))
    (tmp_path / "model.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    result = in_new_process(PRELUDE, {"FOLDER": str(tmp_path), "SAMPLES": json.dumps(samples(page))})
    assert "Falling back" not in result.stdout


def test_the_options_page_has_the_options_and_their_values():
    source = (ROOT / "src/config.rs").read_text()
    settings = dict(re.findall(r'Setting \{\s*name: "(\w+)",\s*valid: ("[^"]*"|\w+)', source))
    table = (ROOT / "docs/options.md").read_text().split("| Option |")[1].split("\n\n")[0]
    rows = [line.split("|") for line in table.splitlines()[2:]]
    documented = {name: row[2] for row in rows for name in re.findall(r"`(\w+)`", row[1])}
    assert documented.keys() == settings.keys()
    for name, valid in settings.items():
        if re.fullmatch(r'"\w+(, \w+)* or \w+"', valid):
            assert set(re.findall(r"`(\w+)`", documented[name])) == set(re.findall(r"\w+", valid)) - {"or"}


def test_the_commands_in_the_manual_parse():
    lines = [
        line
        for page in PAGES
        for line in re.findall(r"^ort-mlx (?:doctor|run |\w+ \S+\.onnx)[^#\n]*", page.read_text(), re.M)
    ]
    assert {_parser().parse_args(line.split()[1:]).command for line in lines} == {
        "bench",
        "check",
        "doctor",
        "explain",
        "profile",
        "run",
    }
