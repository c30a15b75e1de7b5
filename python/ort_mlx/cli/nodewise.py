"""Walks a model one node at a time, with each node as a model of its own and its real operands."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from . import sessions
from .console import CommandError, node_label
from .model import RANDOM, attribute, describe, reads
from .segments import in_order, value_info
from .sessions import Edited, Feed

# The provider works out values up to this size on the host, if they follow from shapes and constants.
MOST_HOST_ELEMENTS = 256

# Runs a node's model on a feed, and returns its outputs.
Visit = Callable[[onnx.NodeProto, Edited, Feed], Feed]


class Walk:
    """Work on weights alone goes with each node that needs it, and arithmetic on shapes is not visited."""

    def __init__(self, model: onnx.ModelProto, folder: Path, feed: Feed, visit: Visit) -> None:
        self.model = model
        self.folder = folder
        self.visit = visit
        self.values = dict(feed)
        self.weights: dict[str, onnx.TensorProto] = {}
        # The nodes that make values from weights alone, by each of their outputs.
        self.makers: dict[str, onnx.NodeProto] = {}
        self.on_host: set[str] = set()
        self.host_nodes = 0

    def through(self, graph: onnx.GraphProto) -> None:
        self.weights |= {one.name: one for one in graph.initializer if one.name not in self.values}
        nodes = _needed(list(in_order(list(graph.node))), {value.name for value in graph.output})
        uses = Counter(name for node in nodes for name in reads(node))
        uses.update(value.name for value in graph.output)
        own = {name for node in nodes for name in node.output}
        for node in nodes:
            try:
                self._step(node, [name for name in node.output if uses[name]])
            except CommandError as error:
                raise CommandError(f"at {node_label(describe(node))}: {error}") from error
            for name in reads(node) & own:
                uses[name] -= 1
                if uses[name] == 0:
                    self.values.pop(name, None)

    def _step(self, node: onnx.NodeProto, outputs: list[str]) -> None:
        varying = reads(node) & self.values.keys()
        if not varying and node.op_type not in RANDOM:
            self.makers |= dict.fromkeys(outputs, node)
        elif node.op_type == "Identity":
            # ONNX Runtime removes these before any provider sees them.
            self._alias(node.output[0], node.input[0])
        elif node.op_type == "If" and node.input[0] in self.values:
            self._enter_branch(node)
        else:
            self.values |= self._results(node, outputs, varying)

    def _enter_branch(self, node: onnx.NodeProto) -> None:
        branch = attribute(node, "then_branch" if self.values[node.input[0]].item() else "else_branch")
        self.through(branch)
        for outer, inner in zip(node.output, (value.name for value in branch.output), strict=True):
            if inner in self.values:
                self._alias(outer, inner)
            elif outer != inner:
                self.makers[outer] = helper.make_node("Identity", [inner], [outer])

    def _alias(self, name: str, original: str) -> None:
        self.values[name] = self.values[original]
        if original in self.on_host:
            self.on_host.add(name)

    def _results(self, node: onnx.NodeProto, outputs: list[str], varying: set[str]) -> Feed:
        follows_from_shapes = node.op_type in ("Shape", "Size") or (varying and varying <= self.on_host)
        if follows_from_shapes and node.op_type not in RANDOM:
            part, feed = self._alone(node, outputs, varying, constant=set())
            results = sessions.run(sessions.open_reference(part), feed)
            if all(_is_small(result) for result in results.values()):
                self.on_host.update(results)
                self.host_nodes += 1
                return results
        # With every operand a constant, ONNX Runtime would compute the node as it loads.
        constant = varying & self.on_host if varying - self.on_host else set()
        return self.visit(node, *self._alone(node, outputs, varying, constant))

    def _alone(
        self, node: onnx.NodeProto, outputs: list[str], varying: set[str], constant: set[str]
    ) -> tuple[Edited, Feed]:
        feed = {name: self.values[name] for name in sorted(varying - constant)}
        nodes = {id(node): node}
        weights = {name: numpy_helper.from_array(self.values[name], name) for name in constant}
        waiting = list(reads(node) - varying)
        while waiting:
            name = waiting.pop()
            if name in self.weights:
                weights[name] = self.weights[name]
            elif name in self.makers and id(maker := self.makers[name]) not in nodes:
                nodes[id(maker)] = maker
                waiting += reads(maker)
        graph = helper.make_graph(
            list(in_order(list(nodes.values()))),
            "node",
            [value_info(name, value) for name, value in feed.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            list(weights.values()),
            sparse_initializer=self.model.graph.sparse_initializer,
        )
        part = onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            graph=graph,
        )
        return Edited(part.SerializeToString(), self.folder), feed


def _needed(nodes: list[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    names = set(outputs)
    kept = []
    for node in reversed(nodes):
        if names.intersection(node.output):
            kept.append(node)
            names |= reads(node)
    return kept[::-1]


def _is_small(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= MOST_HOST_ELEMENTS
