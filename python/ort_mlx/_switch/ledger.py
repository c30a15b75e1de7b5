"""What `ort-mlx run` prints at exit: each model's share of nodes on MLX, and its runs.

Pools kill their workers, so nothing waits for a worker's exit. Each process has a file in one folder, with
a line for each model, and rewrites the count at the start of that line in each run.
"""

import atexit
import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._messages import counted, one_line
from .._native import counters

# The process that reports and the folder, with a colon between them.
VARIABLE = "ORT_MLX_LEDGER"
DIGITS = 20


class _Model(NamedTuple):
    label: str
    claimed: int
    refused: int


class _Book:
    """One process's file."""

    def __init__(self) -> None:
        # The counters cover the whole process, so models load one at a time.
        self.loading = threading.RLock()
        self.writing = threading.Lock()
        self.file: int | None = None
        self.end = 0
        self.offsets: dict[_Model, int] = {}
        self.runs: Counter[_Model] = Counter()

    def add(self, model: _Model, runs: int) -> None:
        # A full disk, or a worker that outlives the folder, must not fail the program.
        with self.writing, contextlib.suppress(OSError):
            if self.file is None:
                self.file = tempfile.mkstemp(dir=_folder)[0]
            self.runs[model] += runs
            text = f"{self.runs[model]:{DIGITS}}"
            if model not in self.offsets:
                text += f"{json.dumps(model)}\n"
                self.offsets[model] = self.end
                self.end += len(text)
            os.pwrite(self.file, text.encode(), self.offsets[model])


_reporter, _, _folder = os.environ.get(VARIABLE, "").partition(":")
_book = _Book()
# By identity, since a subclass of a session need not be hashable.
_models: dict[int, _Model] = {}


def _start_afresh() -> None:
    global _book
    _book = _Book()


os.register_at_fork(after_in_child=_start_afresh)


def begin() -> None:
    """Has the program that replaces this process keep a ledger, and report it."""
    os.environ[VARIABLE] = f"{os.getpid()}:{tempfile.mkdtemp(prefix='ort-mlx-')}"


def is_kept() -> bool:
    return bool(_folder)


def _remember(owner: Any, model: _Model) -> None:
    _models[id(owner)] = model
    weakref.finalize(owner, _models.pop, id(owner), None).atexit = False


@contextlib.contextmanager
def loading(session: Any, label: str) -> Iterator[None]:
    """Enters the session that the block loads."""
    if not is_kept():
        yield
        return
    with _book.loading:
        before = counters()
        yield
        after = counters()
    claimed = after["claimed_nodes"] - before["claimed_nodes"]
    refused = after["refused_nodes"] - before["refused_nodes"]
    _remember(session, model := _Model(label, claimed, refused))
    _book.add(model, runs=0)


def share_entry(session: Any, runner: Any) -> None:
    """Counts the runs of `runner` as the session's."""
    if model := _models.get(id(session)):
        _remember(runner, model)


def count_run(session: Any) -> None:
    if model := _models.get(id(session)):
        _book.add(model, runs=1)


def report_at_exit() -> None:
    atexit.register(_report)


def _report() -> None:
    if _reporter != str(os.getpid()):
        return
    runs: Counter[_Model] = Counter()
    for file in sorted(Path(_folder).glob("*")):
        # The last piece is empty, or a line that a worker has not finished.
        for line in file.read_text().split("\n")[:-1]:
            runs[_Model(*json.loads(line[DIGITS:]))] += int(line[:DIGITS])
    shutil.rmtree(_folder, ignore_errors=True)
    # A session that was loaded again at once, as `set_providers` does, needs no line of its own.
    used = {model.label for model, count in runs.items() if count}
    listed = [model for model, count in runs.items() if count or model.label not in used]
    lines = [f"{model.label}: {_share(model)}, {counted(runs[model], 'run')}" for model in listed]
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    for line in lines or ["the program loaded no model through ONNX Runtime's Python interface"]:
        print(f"ort-mlx: {one_line(line)}", file=sys.stderr)


def _share(model: _Model) -> str:
    total = model.claimed + model.refused
    if total == 0:
        return "loaded without MLX"
    return f"{model.claimed} of {counted(total, 'node')} on MLX ({100 * model.claimed // total}%)"
