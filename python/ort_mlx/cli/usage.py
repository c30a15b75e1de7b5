"""What an input is for, judged by how the graph uses it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from .model import attribute, graphs

# These pass their first operand's elements on.
CARRIERS = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}

# By operator: the operands that are indices, each with the operand that is its table.
LOOKUPS = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 3}}

# By domain and operator: the operands that are caches, each with the output that extends it.
CACHES = {
    ("", "Attention"): {4: 1, 5: 2},
    ("com.microsoft", "Attention"): {4: 1},
    ("com.microsoft", "GroupQueryAttention"): {3: 1, 4: 2},
    ("com.microsoft", "MultiHeadAttention"): {6: 1, 7: 2},
}

Dims = list[int | str]


class Cache(NamedTuple):
    axis: int
    """The one that grows."""
    present: str
    head_size: int | None


# Some exporters give all unknown sizes one of these names, which does not mean that they are equal.
PLACEHOLDERS = {"?", "-1", "None"}


def declared_dims(value: onnx.ValueInfoProto) -> Dims:
    """A size without a name is called `VALUE:AXIS`."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if dim.dim_param not in {"", *PLACEHOLDERS} else f"{value.name}:{axis}")
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    ]


class Usage:
    def __init__(self, top: onnx.GraphProto) -> None:
        self.readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self.weights: dict[str, list[int]] = {}
        self.values: dict[str, onnx.ValueInfoProto] = {}
        self.outputs: set[str] = set()
        for graph in graphs(top):
            self.weights.update({tensor.name: list(tensor.dims) for tensor in graph.initializer})
            self.values.update({value.name: value for value in (*graph.value_info, *graph.output)})
            self.outputs.update(value.name for value in graph.output)
            for node in graph.node:
                for index, name in enumerate(node.input):
                    self.readers[name].append((node, index))
                if node.op_type == "Constant" and node.output and (tensor := attribute(node, "value")):
                    self.weights[node.output[0]] = list(tensor.dims)
        for graph in graphs(top):
            for node in graph.node:
                if node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in self.weights:
                    self.weights[node.output[0]] = self.weights[node.input[0]]

    def dims(self, name: str) -> Dims:
        return declared_dims(self.values[name]) if name in self.values else []

    def uses(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """Each node that the value's elements reach unchanged, and as which operand."""
        waiting = [name]
        seen = {name}
        while waiting:
            for node, index in self.readers[waiting.pop()]:
                if node.op_type not in CARRIERS or index > 0:
                    yield node, index
                elif node.output[0] not in seen:
                    seen.add(node.output[0])
                    waiting.append(node.output[0])

    def _reaches(self, name: str, *places: tuple[str, int]) -> bool:
        return any((node.op_type, index) in places for node, index in self.uses(name))

    def _known_dims(self, name: str) -> Dims:
        return [*self.weights[name]] if name in self.weights else self.dims(name)

    def table_rows(self, name: str) -> int | None:
        """The size of the smallest table that the value indexes, of those whose size is fixed."""
        rows = [
            dims[attribute(node, "axis", attribute(node, "gather_axis", 0))]
            for node, index in self.uses(name)
            if index in LOOKUPS.get(node.op_type, {})
            and (dims := self._known_dims(node.input[LOOKUPS[node.op_type][index]]))
        ]
        return min((count for count in rows if isinstance(count, int)), default=None)

    def is_length(self, name: str) -> bool:
        compared = [(op_type, index) for op_type in COMPARISONS for index in (0, 1)]
        return self._reaches(name, *compared, ("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1))

    def is_position(self, name: str) -> bool:
        """Rotary embedding takes positions, and in a plain export multiplies them by frequencies."""
        places = ("MatMul", 1), ("RotaryEmbedding", 1), ("RotaryEmbedding", 3), ("GroupQueryAttention", 9)
        return self._reaches(name, *places)

    def is_condition(self, name: str) -> bool:
        return self._reaches(name, ("If", 0))

    def is_convolved(self, name: str) -> bool:
        return self._reaches(name, ("Conv", 0))

    def channels(self, name: str) -> int | None:
        """What a convolution that reads the value directly expects."""
        for node, index in self.readers[name]:
            if (node.op_type, index) == ("Conv", 0) and node.input[1] in self.weights:
                return self.weights[node.input[1]][1] * int(attribute(node, "group", 1))
        return None

    def cache(self, name: str) -> Cache | None:
        """A cache is an attention operator's past, or the start of a Concat that the graph returns."""
        for node, index in self.readers[name]:
            if (node.op_type, index) == ("Concat", 0) and node.output[0] in self.outputs:
                return Cache(attribute(node, "axis", 1), node.output[0], None)
            if output := CACHES.get((node.domain, node.op_type), {}).get(index):
                return Cache(-2, "".join(node.output[output : output + 1]), self._head_size(node))
        return None

    def _head_size(self, attention: onnx.NodeProto) -> int | None:
        heads = attribute(attention, "num_heads", attribute(attention, "q_num_heads"))
        match self.dims(attention.output[0]):
            case [_, _, int(width)] if heads:
                return width // int(heads)
            case [_, _, _, int(head_size)]:
                return head_size
        return None
