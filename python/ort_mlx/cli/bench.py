"""`ort-mlx bench`: times and memory, with each provider in a process of its own."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from .. import memory_stats
from . import inputs, process, sessions
from .console import CommandError, Report, input_lines, milliseconds, one_line, size, table
from .model import excluded, load, warn_of_unmatched_exclusions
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
            with inputs.running(f"Measuring {provider}", described):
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

    call = sessions.prepared_run(session, feed)

    def timed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    first = timed()
    # The second run is not warm yet: it compiles what the first one saw.
    call()
    warm = [timed() for _ in range(runs or LEAST_RUNS)]
    while not runs and sum(warm) < SECONDS and len(warm) < MOST_RUNS:
        warm.append(timed())
    resident_bytes = process.peak_resident_bytes() - idle
    if provider == MLX and excluded(options):
        warn_of_unmatched_exclusions(load(model), session, options)
    taken, left = sessions.placement(session, provider)
    return {
        "nodes": taken,
        "nodes_elsewhere": len(left),
        "load_seconds": load_seconds,
        "first_seconds": first,
        "warm_seconds": statistics.median(warm),
        "p95_seconds": float(np.percentile(warm, 95)),
        "fastest_seconds": min(warm),
        "runs": len(warm),
        "resident_bytes": resident_bytes,
        "mlx_peak_bytes": memory_stats()["peak_bytes"] if provider == MLX else None,
    }


def render(report: Report) -> str:
    measured = [one for one in report["providers"] if "error" not in one]
    cpu = next((one["warm_seconds"] for one in measured if one["provider"] == CPU), None)
    rows = [["Provider", "Nodes", "Load", "First", "Warm", "p95", "Fastest", "Runs", "Speed-up", "Memory"]]
    for one in measured:
        rows.append(
            [
                one["provider"].removesuffix("ExecutionProvider"),
                f"{one['nodes']} of {one['nodes'] + one['nodes_elsewhere']}",
                *(
                    milliseconds(one[f"{kind}_seconds"])
                    for kind in ("load", "first", "warm", "p95", "fastest")
                ),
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
            "Warm is the median, p95 the 95th percentile, and the speed-up is over the CPU provider.",
            "Memory is the growth in the process's resident peak, which may miss a GPU's buffers.",
            f"MLX's own peak was {size(measured[0]['mlx_peak_bytes'])}.",
        ]
    )
