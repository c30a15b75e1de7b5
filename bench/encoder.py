"""Times a BERT encoder beside the same one written by hand, in MLX or PyTorch."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import ort_mlx
from contest import Pair, check, in_turns, open_session, seconds
from support import harness


def save_weights(model: Path, target: Path) -> None:
    """Exports leave a linear layer's matrix without a name, so it is found through its bias."""
    graph = onnx.load(model).graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    matrices = {node.output[0]: node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for bias, product in (node.input for node in graph.node if node.op_type == "Add"):
        if bias in weights and product in matrices:
            weights[bias.removesuffix("bias") + "weight"] = weights.pop(matrices[product])
    np.savez(target, allow_pickle=False, **weights)


def compare(model: Path, batch: int, device: str, framework: str, python: Path, duration: float) -> Pair:
    """Our warm time and the framework's, for 12 heads and 128 tokens."""
    session = open_session(model, device, 1)
    feed = harness.tokens(batch, 128)
    with tempfile.TemporaryDirectory() as folder:
        save_weights(model, Path(folder, "weights.npz"))
        np.savez(Path(folder, "feed.npz"), **feed)
        command = [
            python,
            Path(__file__).with_name("encoder_worker.py"),
            framework,
            device,
            ort_mlx.library_path(),
        ]
        pipe = subprocess.PIPE
        with subprocess.Popen([*map(str, command)], cwd=folder, stdin=pipe, stdout=pipe, text=True) as worker:

            def theirs() -> float:
                assert worker.stdin and worker.stdout
                print(file=worker.stdin, flush=True)
                return float(worker.stdout.readline())

            theirs()
            check(framework, session.run(None, feed)[0], np.load(Path(folder, "answer.npy")))
            return in_turns([partial(seconds, lambda: session.run(None, feed)), theirs], duration, 5)
