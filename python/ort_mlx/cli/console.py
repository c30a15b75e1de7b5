"""Errors, progress and text."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from .._messages import cause
from .._messages import counted as counted
from .._messages import one_line as one_line

# What a command found. It is printed as JSON, or by the command's `render`.
Report = dict[str, Any]


class CommandError(Exception):
    """A failure that the user can act on, shown as one line."""


class RunError(CommandError):
    """A model that loaded failed on its inputs."""


@contextlib.contextmanager
def failing_as(what: str, kind: type[CommandError] = CommandError) -> Iterator[None]:
    """For calls into ONNX Runtime, protobuf and NumPy, whose errors share no narrower class."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        raise kind(f"{what}: {getattr(error, 'strerror', None) or cause(error)}") from error


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Names the work on standard error, if it takes long enough to wonder."""
    timer = threading.Timer(1, lambda: print(f"{one_line(activity)}...", file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def size(count: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.2f} ms"


def operator_name(node: Report) -> str:
    """With its domain, unless it is one of the standard's."""
    domain = node.get("domain", "ai.onnx")
    return str(node["op_type"] if domain == "ai.onnx" else f"{domain}.{node['op_type']}")


def node_label(node: Report) -> str:
    return one_line(f'"{node["name"]}" ({operator_name(node)})')


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Indented lines with aligned columns."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in cells]


def input_rows(inputs: Sequence[Report]) -> list[tuple[str, str, str]]:
    """Names, type and source. Inputs that are alike, such as a decoder's caches, share a row."""
    alike: dict[tuple[str, str], list[str]] = {}
    for one in inputs:
        alike.setdefault((f"{one['dtype']}{one['shape']}", one["source"]), []).append(one["name"])
    return [
        (names[0] + (f" and {len(names) - 1} more" if names[1:] else ""), *about)
        for about, names in alike.items()
    ]


def input_lines(inputs: Sequence[Report]) -> list[str]:
    return ["Inputs", *table(input_rows(inputs)), ""] if inputs else []
