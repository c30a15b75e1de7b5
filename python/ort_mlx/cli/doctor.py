"""`ort-mlx doctor`: what is installed, and whether the real device behaves."""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata

import onnxruntime

from . import cache_timing, process, selftest
from .console import CommandError, Report, milliseconds, one_line, progress, size, table

VARIABLES = ("ONNXRUNTIME_EP_MLX_", "MLX_", "MTL_")
# The chip, and what macOS lets the GPU wire (0 is its default).
SYSCTL = ("machdep.cpu.brand_string", "iogpu.wired_limit_mb")


def run(arguments: argparse.Namespace) -> Report:
    options = dict(arguments.option)
    report: Report = {
        "versions": {name: metadata.version(name) for name in ("ort-mlx", "onnx", "numpy")}
        | {"onnxruntime": onnxruntime.__version__, "python": platform.python_version()},
        "system": _system(),
        "environment": {
            name: value for name, value in sorted(os.environ.items()) if name.startswith(VARIABLES)
        },
        "options": options,
        "device": {},
        "budgets": {},
        "cache_timings": [],
    }
    try:
        with progress("Starting MLX"):
            report |= process.in_new_process(selftest.start, options)
        tests = [_test(name, test, options) for name, test in selftest.TESTS.items()]
    except CommandError as error:
        tests = [{"name": "start", "result": "failed", "detail": str(error)}]
    else:
        try:
            with progress("Timing key-value caches"):
                report["cache_timings"] = process.in_new_process(cache_timing.measure, options)
        except Exception as error:
            tests.append({"name": "cache timing", "result": "failed", "detail": one_line(str(error))})
    return {"ok": all(test["result"] != "failed" for test in tests), **report, "tests": tests}


def _system() -> Report:
    system = {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }
    for key in SYSCTL if sys.platform == "darwin" else ():
        system[key] = subprocess.run(
            ["/usr/sbin/sysctl", "-n", key], capture_output=True, text=True
        ).stdout.strip()
    return system


def _test(name: str, test: Callable[[dict[str, str]], str], options: dict[str, str]) -> Report:
    """Each has a process of its own, so that a crash is a finding and a budget does not linger."""
    try:
        with progress(f"Testing {name}"):
            result = "passed"
            detail = process.in_new_process(test, options)
    except selftest.NotApplicable as reason:
        result = "skipped"
        detail = str(reason)
    except Exception as error:
        result = "failed"
        detail = str(error)
    return {"name": name, "result": result, "detail": one_line(detail)}


def _timing_row(timing: Report) -> tuple[str, str, str]:
    rows = f"{timing['rows_in_use']} of {timing['capacity']}"
    return rows, milliseconds(timing["wrapped_seconds"]), milliseconds(timing["copied_seconds"])


def render(report: Report) -> str:
    lines = []
    for section in ("versions", "system", "environment", "options", "device", "budgets"):
        if rows := [(name, "not set" if value is None else value) for name, value in report[section].items()]:
            lines += [section.capitalize(), *table(rows)]
    lines += [
        "Self-test",
        *table([(test["name"], test["result"], test["detail"]) for test in report["tests"]]),
    ]
    if timings := report["cache_timings"]:
        lines.append(f"One attention step, with {size(timings[0]['cache_bytes'])} of key-value caches")
        lines += table([("Rows in use", "Wrapped", "Rows copied"), *map(_timing_row, timings)])
    verdict = (
        "No test failed." if report["ok"] else "A test FAILED. Please paste all of this into a bug report."
    )
    return "\n".join(["```text", *lines, "```", verdict])
