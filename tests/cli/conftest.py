import json

import onnx
import pytest

from ort_mlx.cli import main


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    return folder


@pytest.fixture
def save(folder):
    def save(model, **options):
        onnx.save(model, folder / "modèle $1.onnx", **options)
        return folder / "modèle $1.onnx"

    return save


@pytest.fixture
def command(capfd):
    """Runs `ort-mlx`, checks its status, and returns its JSON, its text or its one-line error."""

    def command(*words, status=0):
        returned = main([str(word) for word in words])
        out, err = capfd.readouterr()
        assert returned == status, out + err
        if status == 2:
            (line,) = (line for line in err.splitlines() if not line.endswith("..."))
            assert line.startswith("ort-mlx: ") and not out
            return line
        return json.loads(out) if "--json" in words else out

    return command
