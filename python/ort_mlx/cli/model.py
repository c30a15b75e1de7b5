"""Reading a model's file and walking its graph."""

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from .console import CommandError, Report, failing_as, one_line, progress

RANDOM = frozenset(
    ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
)


def load(path: Path) -> onnx.ModelProto:
    """External data stays in its file."""
    with progress(f"Reading {path.name}"), failing_as(f"cannot read {path} as an ONNX model"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.graph.output:
        raise CommandError(f"cannot read {path} as an ONNX model: it has no outputs")
    return model


def relocate_external_data(model: onnx.ModelProto, path: Path) -> Path:
    """The folder from which edited copies of the model can read its external data.

    ONNX Runtime lets a model's data lie beside the model, or beside the file that the model is a link to,
    as in Hugging Face's cache. A copy in memory gets one folder, so links are followed here.
    """
    allowed = [path.absolute().parent.resolve(), path.resolve().parent]
    entries = [entry for one in _tensors(model) for entry in one.external_data if entry.key == "location"]
    files = [(allowed[0] / entry.value).resolve() for entry in entries]
    if not files or not all(any(map(file.is_relative_to, allowed)) for file in files):
        return allowed[0]
    folder = Path(os.path.commonpath([file.parent for file in files]))
    for entry, file in zip(entries, files, strict=True):
        entry.value = str(file.relative_to(folder))
    return folder


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(model.graph):
        yield from graph.initializer
    for node in nodes(model):
        yield from (one.t for one in node.attribute if one.HasField("t"))


def describe(node: onnx.NodeProto) -> Report:
    """A node without a name goes by its first output's, as in the provider."""
    name = node.name or next(filter(None, node.output), "")
    return {"name": name, "op_type": node.op_type, "domain": node.domain or "ai.onnx"}


def option(options: Mapping[str, str], name: str) -> str:
    """As the provider will find it: given, or else in the environment."""
    return options.get(name, os.environ.get(f"ONNXRUNTIME_EP_MLX_{name.upper()}", ""))


def excluded(options: Mapping[str, str]) -> list[str]:
    return [name.strip() for name in option(options, "exclude").split(",") if name.strip()]


def warn_of_unmatched_exclusions(
    model: onnx.ModelProto, session: ort.InferenceSession, options: Mapping[str, str]
) -> None:
    """The provider warns too, but in ONNX Runtime's log, which the commands keep quiet."""
    parts = session.get_provider_graph_assignment_info()
    known = {name for part in parts for node in part.get_nodes() for name in (node.name, node.op_type)}
    known.update(name for node in nodes(model) for name in (describe(node)["name"], node.op_type))
    for name in excluded(options):
        if name not in known:
            warning = f'exclude names "{name}", but no operator or node in the model has that name'
            print(f"ort-mlx: warning: {one_line(warning)}", file=sys.stderr)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies at any depth inside it."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from graphs(body)


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node, in bodies and functions too."""
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        yield node
        yield from (inner for body in bodies(node) for graph in graphs(body) for inner in graph.node)


def reads(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and what its bodies capture."""
    names = set(node.input)
    for body in bodies(node):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        names |= {value.name for value in body.output}.union(*map(reads, body.node)) - own
    return names - {""}


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def clear_accuracy_levels(model: onnx.ModelProto) -> int:
    """Takes away MatMulNBits' leave to round its activations. Returns how many nodes had it."""
    cleared = 0
    for node in nodes(model):
        if node.op_type != "MatMulNBits":
            continue
        for one in node.attribute:
            if one.name == "accuracy_level" and one.i > 1:
                one.i = 0
                cleared += 1
    return cleared
