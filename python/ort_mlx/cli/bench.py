"""`ort-mlx bench`: times and memory, with each provider in a process of its own."""

import argparse
import statistics
import time
from pathlib import Path

import onnxruntime as ort

from .. import memory_stats
from . import inputs, process, sessions
from .console import CommandError, Report, failing_as, input_lines, one_line, progress, size, table
from .model import load
from .sessions import CPU, MLX, Feed

# It calls web services, and runs no ordinary node.
SKIPPED = {"AzureExecutionProvider"}
# Core ML's default is its older format, which has fewer operators.
OTHERS_OPTIONS = {"CoreMLExecutionProvider": {"ModelFormat": "MLProgram"}}
SECONDS = 3
LEAST_RUNS = 3
MOST_RUNS = 100


def run(arguments: argparse.Namespace) -> Report:
    feed, described = inputs.prepare(load(arguments.model), arguments)
    others = [name for name in ort.get_available_providers() if name not in {*SKIPPED, MLX}]
    results = []
    for provider in [MLX, *others]:
        options = dict(arguments.option) if provider == MLX else OTHERS_OPTIONS.get(provider, {})
        try:
            with progress(f"Measuring {provider}"):
                result = process.in_new_process(
                    _measure, arguments.model, provider, options, feed, arguments.runs
                )
        except CommandError as error:
            if provider == MLX:
                raise
            result = {"error": str(error)}
        results.append({"provider": provider, **result})
    return {"inputs": described, "providers": results}


def _measure(model: Path, provider: str, options: dict[str, str], feed: Feed, runs: int | None) -> Report:
    idle = process.peak_resident_bytes()
    start = time.perf_counter()
    session = (
        sessions.open_mlx(model, options)
        if provider == MLX
        else sessions.open_other(model, provider, options)
    )
    load_seconds = time.perf_counter() - start

    def timed() -> float:
        start = time.perf_counter()
        session.run(None, feed)
        return time.perf_counter() - start

    start = time.perf_counter()
    sessions.run(session, feed)
    first = time.perf_counter() - start
    # The second run is not warm yet: it compiles what the first one saw.
    sessions.run(session, feed)
    with failing_as(f"a later run failed on {provider}"):
        warm = [timed() for _ in range(runs or LEAST_RUNS)]
        while not runs and sum(warm) < SECONDS and len(warm) < MOST_RUNS:
            warm.append(timed())
    taken, left = sessions.placement(session, provider)
    return {
        "nodes": taken,
        "nodes_elsewhere": len(left),
        "load_seconds": load_seconds,
        "first_seconds": first,
        "warm_seconds": statistics.median(warm),
        "fastest_seconds": min(warm),
        "runs": len(warm),
        "resident_bytes": process.peak_resident_bytes() - idle,
        "mlx_peak_bytes": memory_stats()["peak_bytes"] if provider == MLX else None,
    }


def render(report: Report) -> str:
    measured = [one for one in report["providers"] if "error" not in one]
    cpu = next((one["warm_seconds"] for one in measured if one["provider"] == CPU), None)
    rows = [["Provider", "Nodes", "Load", "First", "Warm", "Fastest", "Runs", "Speed-up", "Memory"]]
    for one in measured:
        rows.append(
            [
                one["provider"].removesuffix("ExecutionProvider"),
                f"{one['nodes']} of {one['nodes'] + one['nodes_elsewhere']}",
                *(f"{1000 * one[f'{kind}_seconds']:.2f} ms" for kind in ("load", "first", "warm", "fastest")),
                one["runs"],
                f"{cpu / one['warm_seconds']:.2f}x" if cpu else "",
                size(one["resident_bytes"]),
            ]
        )
    return "\n".join(
        [
            *input_lines(report["inputs"]),
            *table(rows),
            *(
                f"  {one_line(one['error'])} ({one['provider']})"
                for one in report["providers"]
                if "error" in one
            ),
            "",
            "Warm is the median, and the speed-up is over the CPU provider.",
            "Memory is the growth in the process's resident peak, which may miss a GPU's buffers.",
            f"MLX's own peak was {size(measured[0]['mlx_peak_bytes'])}.",
        ]
    )
