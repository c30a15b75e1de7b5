"""Reading a model's file and walking its graph."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from .console import CommandError, failing_as, progress


def load(path: Path) -> onnx.ModelProto:
    """External data stays in its file."""
    with progress(f"Reading {path.name}"), failing_as(f"cannot read {path} as an ONNX model"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.graph.output:
        raise CommandError(f"cannot read {path} as an ONNX model: it has no outputs")
    return model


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
