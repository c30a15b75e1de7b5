"""Stretches of a model's nodes, each as a model of its own."""

import heapq
from collections.abc import Iterator, Set
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from .model import reads
from .sessions import Edited, Feed


def in_order(nodes: list[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The file's order, except where that has a reader before its producer."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    sorter = TopologicalSorter(
        {index: [maker[name] for name in reads(node) if name in maker] for index, node in enumerate(nodes)}
    )
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        yield nodes[index]


def value_info(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(
            name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None
        )
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


class Segments:
    """Work on constants alone is no position of its own: it goes with each segment that needs it."""

    def __init__(self, model: onnx.ModelProto, folder: Path, feed: Feed, random: Set[str]) -> None:
        self.model = model
        self.folder = folder
        self.ordered = [(node, reads(node)) for node in in_order(list(model.graph.node))]
        needed = {
            node.output[0] for node in self._needed({value.name for value in model.graph.output}, feed)[0]
        }
        self.nodes: list[onnx.NodeProto] = []
        self.last_use: dict[str, int] = {}
        varying = set(feed)
        for node, names in self.ordered:
            if node.output[0] in needed and (names & varying or node.op_type in random):
                self.last_use.update(dict.fromkeys(names, len(self.nodes)))
                self.nodes.append(node)
                varying.update(node.output)
        self.last_use.update({value.name: len(self.nodes) for value in model.graph.output})

    def _needed(self, outputs: set[str], given: Feed) -> tuple[list[onnx.NodeProto], set[str]]:
        """The nodes that compute `outputs` from what is given, and every value that they read."""
        nodes = []
        names = set(outputs)
        for node, read in reversed(self.ordered):
            if any(name in names and name not in given for name in node.output):
                nodes.append(node)
                names |= read
        return nodes[::-1], names

    def cut(self, start: int, stop: int, given: Feed) -> tuple[Edited, Feed]:
        """The nodes from `start` up to `stop`, returning only what later nodes need, and their feed."""
        made = (name for node in self.nodes[start:stop] for name in node.output)
        outputs = [name for name in made if self.last_use.get(name, -1) >= stop]
        nodes, names = self._needed(set(outputs), given)
        feed = {name: value for name, value in given.items() if name in names}
        whole = self.model.graph
        declared = {value.name: value for value in self.model.graph.input}
        part = onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),
            opset_import=self.model.opset_import,
            functions=self.model.functions,
        )
        part.graph.name = whole.name
        part.graph.node.extend(nodes)
        part.graph.input.extend(declared.get(name) or value_info(name, value) for name, value in feed.items())
        part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        constants = names - feed.keys()
        part.graph.initializer.extend(one for one in whole.initializer if one.name in constants)
        part.graph.sparse_initializer.extend(
            one for one in whole.sparse_initializer if one.values.name in constants
        )
        return Edited(part.SerializeToString(), self.folder), feed
