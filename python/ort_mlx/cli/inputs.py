"""A model's inputs: from an .npz file, or generated. docs/tools.md lists the rules."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from . import bfloat16
from .console import CommandError, Report, RunError, failing_as, input_rows, progress
from .sessions import Feed
from .usage import PLACEHOLDERS, Dims, Usage, declared_dims

SEQUENCE = 32
IMAGE_SIDE = 224
WAVEFORM = 16000
# Up to this many floats in a vector are taken for settings, such as a speed.
MOST_SETTINGS = 8
FROM_THE_FILE = "from the file"


class NeedsInputs(CommandError):
    """An input is of a kind that cannot be generated."""


def prepare(model: onnx.ModelProto, arguments: argparse.Namespace) -> tuple[Feed, list[Report]]:
    """The feed, and a description of each input."""
    declared = {value.name: value for value in model.graph.input}
    given = _read(arguments.inputs, declared) if arguments.inputs else {}
    optional = {tensor.name for tensor in model.graph.initializer} - given.keys()
    values = [value for name, value in declared.items() if name not in optional]
    feed = {}
    described = []
    with failing_as("cannot generate the inputs"):
        generator = _Generator(Usage(model.graph), values, given, arguments.dim)
        for value in values:
            array, source = (
                (given[value.name], FROM_THE_FILE) if value.name in given else generator.make(value)
            )
            feed[value.name] = array
            described.append(
                {"name": value.name, "dtype": array.dtype.name, "shape": list(array.shape), "source": source}
            )
    return feed, described


@contextlib.contextmanager
def running(activity: str, described: list[Report]) -> Iterator[None]:
    """Lists the inputs if the work is slow, and if generated ones make it fail."""
    listed = "; ".join(f"{names} {kind}, {source}" for names, kind, source in input_rows(described))
    try:
        with progress(f"{activity}, with {listed}" if listed else activity):
            yield
    except RunError as error:
        if all(one["source"] == FROM_THE_FILE for one in described):
            raise
        advice = (
            "Generated inputs may not suit the model: set sizes with --dim, or give real ones with --inputs"
        )
        raise RunError(f"{str(error).rstrip('.')}. The inputs were: {listed}. {advice}") from error


def _read(path: Path, declared: dict[str, onnx.ValueInfoProto]) -> Feed:
    with failing_as(f"cannot read {path} as an .npz file"), path.open("rb") as file:
        arrays = dict(np.lib.npyio.NpzFile(file))
    if unknown := arrays.keys() - declared.keys():
        raise CommandError(f"{path} has {min(unknown)!r}, but the model's inputs are {', '.join(declared)}")
    return {name: _typed(array, declared[name], path) for name, array in arrays.items()}


def _typed(array: Any, value: onnx.ValueInfoProto, path: Path) -> Any:
    wanted = _dtype(value)
    # NumPy saves bfloat16 as two bytes of no type, and most people have it as float32.
    if wanted == bfloat16.DTYPE and array.dtype in (np.dtype("V2"), np.dtype(np.float32)):
        return array.view(wanted) if array.dtype.kind == "V" else array.astype(wanted)
    if wanted.kind != "O" and array.dtype != wanted:
        got = "float64 (double)" if array.dtype == np.float64 else array.dtype.name
        raise CommandError(f"input {value.name!r} is {got} in {path}, but the model takes {wanted.name}")
    return array


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    """Of kind "O" for anything but a tensor of numbers."""
    element = value.type.tensor_type.elem_type
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element) if element else object)


def _terms(symbol: str) -> list[str]:
    """Exporters name a sum of sizes "a + b"."""
    return [term.strip() for term in symbol.split("+")]


def _symbols(name: str, symbols: list[str], values: list[onnx.ValueInfoProto]) -> list[str]:
    """What `--dim` means: a symbol by its name or the start of only one, or each size with a placeholder."""
    placeholders = [
        f"{value.name}:{axis}"
        for value in values
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param == name and name in PLACEHOLDERS
    ]
    if placeholders:
        return placeholders
    matches = [name] if name in symbols else [symbol for symbol in symbols if symbol.startswith(name)]
    if len(matches) != 1:
        known = ", ".join(matches or symbols) or "none"
        raise CommandError(f"--dim {name} names no single symbolic size; the model has: {known}")
    return matches


class _Generator:
    def __init__(
        self, usage: Usage, values: list[onnx.ValueInfoProto], given: Feed, asked: list[tuple[str, int]]
    ) -> None:
        self.usage = usage
        self.random = np.random.default_rng(0)
        self.dims = {value.name: declared_dims(value) for value in values}
        named = [dim for dims in self.dims.values() for dim in dims if isinstance(dim, str)]
        symbols = sorted({term for dim in named for term in _terms(dim) if not term.isdecimal()})
        self.sizes = {one: size for name, size in asked for one in _symbols(name, symbols, values)}
        for name, array in given.items():
            for dim, size in zip(self.dims[name], array.shape, strict=False):
                if isinstance(dim, str) and self.sizes.setdefault(dim, size) != size:
                    raise CommandError(f"{dim} is {self.sizes[dim]}, but {size} in the file's {name!r}")

        floats = [value.name for value in values if bfloat16.is_float(_dtype(value))]
        caches = {
            name: cache for name in floats if len(self.dims[name]) >= 3 and (cache := usage.cache(name))
        }
        others = {dim for name, dims in self.dims.items() if name not in caches for dim in dims}
        # A size that ordinary inputs share is no cache's length.
        self.caches = {
            name: cache for name, cache in caches.items() if self.dims[name][cache.axis] not in others
        }
        for name, cache in self.caches.items():
            self._default(self.dims[name][cache.axis], 0)
            self._default(self.dims[name][-1], cache.head_size)
        for name in floats:
            self._default_convolved(name, self.dims[name])
        for dims in self.dims.values():
            if len(dims) > 1:
                self._default(dims[0], 1)

        # The sequence is the second axis of the first input that has one.
        lengths = [dims[1] for name, dims in self.dims.items() if len(dims) > 1 and name not in self.caches]
        self.length = self._size(lengths[0]) if lengths else 1
        self.past = 0
        for name, cache in self.caches.items():
            self.past = self._size(self.dims[name][cache.axis])
            if len(present := usage.dims(cache.present)) == len(self.dims[name]):
                self._default(present[cache.axis], self.past + self.length)

    def _default(self, dim: int | str, size: int | None) -> None:
        if isinstance(dim, str) and size is not None:
            self.sizes.setdefault(dim, size)

    def _default_convolved(self, name: str, dims: Dims) -> None:
        if len(dims) > 2:
            self._default(dims[1], self.usage.channels(name))
        if self.usage.is_convolved(name):
            for dim in dims[2:] if len(dims) == 4 else []:
                self._default(dim, IMAGE_SIDE)
            if len(dims) == 2:
                self._default(dims[1], WAVEFORM)

    def _size(self, dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        if dim in self.sizes:
            return self.sizes[dim]
        return sum(int(term) if term.isdecimal() else self.sizes.get(term, SEQUENCE) for term in _terms(dim))

    def make(self, value: onnx.ValueInfoProto) -> tuple[Any, str]:
        """An array, and what it holds."""
        name = value.name
        dtype = _dtype(value)
        is_plain = dtype.kind in "biu" or bfloat16.is_float(dtype)
        if not is_plain or not value.type.tensor_type.HasField("shape"):
            raise NeedsInputs(f"input {name!r} is not a plain tensor of known rank; give it with --inputs")
        shape = tuple(map(self._size, self.dims[name]))
        elements, source = self._elements(name, dtype, shape)
        return np.broadcast_to(elements, shape).astype(dtype, order="C"), source

    def _elements(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[Any, str]:
        if dtype.kind == "b":
            return (False, "false") if self.usage.is_condition(name) else (True, "true")
        if bfloat16.is_float(dtype):
            if name in self.caches and 0 in shape:
                return 0, "an empty cache"
            if len(shape) <= 1 and np.prod(shape) <= MOST_SETTINGS:
                return 1, "ones"
            return self.random.standard_normal(shape, np.float32), "random normal"
        if rows := self.usage.table_rows(name):
            rows = min(rows, np.iinfo(dtype).max + 1)
            return self.random.integers(0, rows, shape), f"random ids below {rows}"
        if len(shape) <= 1 and self.usage.is_length(name):
            return self.length, "full lengths"
        if dtype.itemsize == 1 and len(shape) > 2:
            return self.random.integers(0, np.iinfo(dtype).max + 1, shape), "random bytes"
        if shape and self.usage.is_position(name):
            return self.past + np.arange(shape[-1]), "positions"
        return 1, "ones"
