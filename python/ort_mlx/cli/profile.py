"""`ort-mlx profile`: time and kernels by operator and by node, beside the CPU provider's."""

import argparse
import contextlib
import json
import time
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

from .. import counters
from . import inputs, sessions
from .console import CommandError, Report, counted, input_lines, milliseconds, operator_name, progress, table
from .model import describe, load, relocate_external_data, warn_of_unmatched_exclusions
from .nodewise import Walk
from .sessions import CPU, Edited, Feed

RUNS = 5
# The second run compiles what the first one saw.
WARM_UP_RUNS = 2
MOST_LISTED = 15
COPIES = ("copy input", "copy outputs")
EMPTY = '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
DISTORTIONS = """\
Each node was timed as a model of its own, less an empty run and MLX's copies in and out. That distorts:
  - Nothing is fused, so patterns such as attention and layer norm cost more than in the whole model.
  - Each result is laid out in full, so transposes, slices and convolutions pay for copies that they
    would otherwise avoid.
  - Nothing overlaps, operands stay in the processor's caches, and times near zero are noise.
Trust the ranking, and take the whole model's row for the real cost."""


def run(arguments: argparse.Namespace) -> Report:
    if arguments.plot:
        from . import profile_plot  # before the long work, in case matplotlib is missing

    model = load(arguments.model)
    options = dict(arguments.option)
    runs = arguments.runs or RUNS
    feed, described = inputs.prepare(model, arguments)
    with inputs.running("Timing the whole model", described):
        whole = _whole(arguments.model, model, options, feed, runs)
    timer = _NodeTimer(options, arguments.scratch / "trace.json", runs)
    walk = Walk(model, relocate_external_data(model, arguments.model), feed, timer.visit)
    with progress("Timing each node"):
        walk.through(model.graph)
        timer.confirm_the_costliest()
    nodes = sorted(timer.rows, key=itemgetter("seconds"), reverse=True)
    report = {
        "inputs": described,
        "whole": whole,
        "sum": _total(nodes),
        "host_nodes": walk.host_nodes,
        "operators": _by_operator(nodes),
        "nodes": nodes,
    }
    if arguments.plot:
        if not nodes:
            raise CommandError("there is nothing to plot, because no node of this model works on its inputs")
        with progress(f"Drawing {arguments.plot}"):
            profile_plot.draw(report, arguments.label, arguments.plot)
    return report


def _fastest(call: Callable[[], Any], runs: int) -> float:
    times = []
    for _ in range(WARM_UP_RUNS + runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times[WARM_UP_RUNS:])


def _kernels(call: Callable[[], Any]) -> int:
    before = counters()["kernels"]
    call()
    return counters()["kernels"] - before


def _whole(path: Path, model: onnx.ModelProto, options: dict[str, str], feed: Feed, runs: int) -> Report:
    session = sessions.open_mlx(path, options)
    warn_of_unmatched_exclusions(model, session, options)
    call = sessions.prepared_run(session, feed)
    whole: Report = {"seconds": _fastest(call, runs), "kernels": _kernels(call), "cpu_seconds": None}
    del session, call
    # The CPU provider lacks some types that MLX has.
    with contextlib.suppress(CommandError):
        whole["cpu_seconds"] = _fastest(sessions.prepared_run(sessions.open_other(path, CPU, {}), feed), runs)
    return whole


class _NodeTimer:
    def __init__(self, options: dict[str, str], trace: Path, runs: int) -> None:
        self.options = options | {"claim": "all", "trace": str(trace)}
        self.trace = trace
        self.runs = runs
        self.rows: list[Report] = []
        self.costliest: list[tuple[Report, Edited, Feed]] = []
        empty = Edited(onnx.parser.parse_model(EMPTY).SerializeToString())
        feed = {"x": np.zeros(1, np.float32)}
        self.empty_on_cpu = _fastest(sessions.prepared_run(sessions.open_reference(empty), feed), 10 * runs)
        session = sessions.open_mlx(empty, self.options | {"exclude": ""})
        self.empty_on_mlx = self._on_mlx(session, feed, 10 * runs)[0]

    def _on_mlx(self, session: ort.InferenceSession, feed: Feed, runs: int) -> tuple[float, int]:
        """The least time that the trace shows for a warm run, without its copies, and a run's kernels."""
        call = sessions.prepared_run(session, feed)
        count = WARM_UP_RUNS + runs
        kernels = [_kernels(call) for _ in range(count)][-1]
        spans = []
        copying = 0.0
        # A span is written when it ends, so a run's copies come before it.
        for event in json.loads(self.trace.read_bytes()):
            if event["name"] in COPIES:
                copying += event["dur"]
            elif event["name"] == "run":
                spans.append((event["dur"] - copying) / 1e6)
                copying = 0.0
        return min(spans[WARM_UP_RUNS:], default=0.0), kernels

    def visit(self, node: onnx.NodeProto, part: Edited, feed: Feed) -> Feed:
        results, figures = self._measure(part, feed)
        self.rows.append(row := describe(node) | figures)
        self.costliest.append((row, part, feed))
        self.costliest.sort(key=lambda entry: -entry[0]["seconds"])
        del self.costliest[MOST_LISTED:]
        return results

    def confirm_the_costliest(self) -> None:
        """A busy moment can slow all runs of one node, so those that will be listed are timed again later."""
        for row, part, feed in self.costliest:
            again = self._measure(part, feed)[1]
            for key in ("seconds", "cpu_seconds"):
                if None not in (row[key], again[key]):
                    row[key] = min(row[key], again[key])

    def _measure(self, part: Edited, feed: Feed) -> tuple[Feed, Report]:
        results = None
        cpu_seconds = None
        with contextlib.suppress(CommandError):
            results, cpu_seconds = self._on_cpu(part, feed)
        session = sessions.open_mlx(part, self.options)
        is_refused = bool(sessions.placement(session)[1])
        if is_refused:
            seconds = _fastest(sessions.prepared_run(session, feed), self.runs) - self.empty_on_cpu
            kernels = 0
        else:
            seconds, kernels = self._on_mlx(session, feed, self.runs)
            seconds -= self.empty_on_mlx
        figures = {
            "on_mlx": not is_refused,
            "seconds": max(seconds, 0.0),
            "cpu_seconds": cpu_seconds,
            "kernels": kernels,
        }
        return results or sessions.run(session, feed), figures

    def _on_cpu(self, part: Edited, feed: Feed) -> tuple[Feed, float]:
        """The session ends here, so that its threads do not spin while MLX is timed."""
        session = sessions.open_reference(part)
        seconds = _fastest(sessions.prepared_run(session, feed), self.runs)
        return sessions.run(session, feed), max(seconds - self.empty_on_cpu, 0)


def _total(rows: list[Report]) -> Report:
    cpu_times = [row["cpu_seconds"] for row in rows]
    return {
        "nodes": len(rows),
        "nodes_elsewhere": sum(not row["on_mlx"] for row in rows),
        "seconds": sum(row["seconds"] for row in rows),
        "cpu_seconds": None if None in cpu_times else sum(cpu_times),
        "kernels": sum(row["kernels"] for row in rows),
    }


def _by_operator(nodes: list[Report]) -> list[Report]:
    groups: dict[tuple[str, str], list[Report]] = {}
    for row in nodes:
        groups.setdefault((row["domain"], row["op_type"]), []).append(row)
    totals = [
        {"op_type": op_type, "domain": domain, **_total(rows)} for (domain, op_type), rows in groups.items()
    ]
    return sorted(totals, key=itemgetter("seconds"), reverse=True)


def _figures(row: Report, total: float | None = None) -> list[object]:
    cpu = row["cpu_seconds"]
    return [
        milliseconds(row["seconds"]),
        f"{row['seconds'] / total:.0%}" if total else "",
        "" if cpu is None else milliseconds(cpu),
        f"{row['seconds'] / cpu:.1f}x" if cpu and cpu >= 1e-6 else "",
        row["kernels"],
    ]


def _more(rows: list[Report]) -> list[str]:
    return [f"  and {len(rows) - MOST_LISTED} more (see --json)"] if rows[MOST_LISTED:] else []


def render(report: Report) -> str:
    total = report["sum"]["seconds"]
    columns = ["MLX", "Share", "CPU provider", "Ratio", "Kernels", ""]
    operators: list[list[object]] = [["Operator", "Nodes", *columns]]
    for row in report["operators"][:MOST_LISTED]:
        note = f"{row['nodes_elsewhere']} refused" if row["nodes_elsewhere"] else ""
        operators.append([operator_name(row), row["nodes"], *_figures(row, total), note])
    operators.append(["All, one by one", report["sum"]["nodes"], *_figures(report["sum"]), ""])
    operators.append(["The whole model", "", *_figures(report["whole"]), ""])
    nodes: list[list[object]] = [["Node", "Operator", *columns]]
    for row in report["nodes"][:MOST_LISTED]:
        nodes.append(
            [row["name"], operator_name(row), *_figures(row, total), "" if row["on_mlx"] else "refused"]
        )
    by_operator = table(operators)
    host = (
        f"Left out: {counted(report['host_nodes'], 'node')} of arithmetic on shapes, which launches nothing."
    )
    return "\n".join(
        [
            *input_lines(report["inputs"]),
            "By operator",
            *by_operator[:-2],
            *_more(report["operators"]),
            *by_operator[-2:],
            "",
            "By node",
            *table(nodes),
            *_more(report["nodes"]),
            "",
            DISTORTIONS,
            *([host] if report["host_nodes"] else []),
        ]
    )
