"""Times every operator beside the CPU provider, and prints the worst first. See docs/performance.md."""

import argparse
import ctypes
import multiprocessing
import os
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import ort_mlx
from cases import CASES
from cases.case import Case, Feed, Tensor, node, normal
from ort_mlx.cli.process import peak_resident_bytes

SCALES = (1, 10)
MOST_TIME = 5
MOST_MEMORY = 4
# Ten times the job may take this much more than ten times the cost, since it leaves the caches.
GROWTH_SLACK = 2
# Less memory than this is lost in the allocators' own steps.
LEAST_BYTES = 4 << 20
SECONDS_FOR_RUNS = 0.03
MOST_RUNS = 20


@dataclass
class Cost:
    seconds: float
    memory: float


@dataclass
class Result:
    """A cost for each of `SCALES`. The CPU provider has none where it lacks a kernel."""

    name: str
    ours: list[Cost]
    theirs: list[Cost]

    def ratios(self, field: str) -> list[float]:
        return [getattr(a, field) / getattr(b, field) for a, b in zip(self.ours, self.theirs, strict=True)]

    def excess(self) -> float:
        """Above one, the case is over a limit."""
        return max(max(self.ratios("seconds")) / MOST_TIME, max(self.ratios("memory")) / MOST_MEMORY)

    def outgrows_its_job(self) -> bool:
        for field in ("seconds", "memory"):
            sides = [side for side in (self.ours, self.theirs) if side]
            growths = [getattr(large, field) / getattr(small, field) for small, large in sides]
            if growths[0] > GROWTH_SLACK * max([SCALES[1], *growths[1:]]):
                return True
        return False


def open_session(model: bytes, device: str | None) -> Any:
    """On the CPU provider, unless there is a device."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if device is None:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ort_mlx.append_to_session_options(options, {"device": device})
    session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    providers = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    if providers != {ort_mlx.ep_name()}:
        raise RuntimeError(f"it ran on {providers or 'no provider'}")
    return session


def run(session: Any, feed: Feed) -> tuple[Cost, list[Tensor]]:
    """The least processor time of a warm run, and how far the first run raised the resident memory."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_resident_bytes()
    answer = session.run(None, feed)
    memory = max(peak_resident_bytes() - before, LEAST_BYTES)
    times: list[float] = []
    # Allocators take two runs to settle, which only a slow case can do without.
    while sum(times) < (SECONDS_FOR_RUNS if len(times) >= 3 else 0.3) and len(times) < MOST_RUNS:
        start = time.process_time()
        session.run(None, feed)
        times.append(time.process_time() - start)
    return Cost(min(times), memory), answer


def compare(case: Case, got: list[Tensor], want: list[Tensor]) -> None:
    for ours, theirs in zip(got, want, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise RuntimeError(f"it gave {ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}")
        if case.is_random:
            ours, theirs = (np.array([one.mean(), one.std()]) for one in (ours, theirs))
        if np.array_equal(ours, theirs):
            continue
        if ours.dtype.kind != "f" and ours.itemsize > 1:
            raise RuntimeError("its integers differ")
        error = np.abs(np.subtract(ours, theirs, dtype=np.float32)).max() / np.abs(theirs).max()
        if not error <= case.tolerance:
            raise RuntimeError(f"its answer is off by {error:.2g} of the largest")


def measure(index: int) -> Result:
    """Runs in a new process, so that no case finds the buffers of another."""
    # Results that pass between two cores' caches make the times jump severalfold from run to run.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    ort_mlx.register_execution_provider_library()
    tiny, feed = node("Exp", lambda _: [normal(1024)]).build(1)
    for side in ("cpu", None):
        open_session(tiny.SerializeToString(), side).run(None, feed)
    case = CASES[index]
    result = Result(case.name, [], [])
    for scale in SCALES:
        proto, feed = case.build(scale)
        model = proto.SerializeToString()
        cost, got = run(open_session(model, "cpu"), feed)
        result.ours.append(cost)
        try:
            cost, want = run(open_session(model, None), feed)
            result.theirs.append(cost)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            # MLX's stock kernels are the next best witness.
            want = open_session(model, "cpu_as_gpu").run(None, feed)
        compare(case, got, want)
    return result


def row(result: Result) -> str:
    times = zip(result.ratios("seconds"), result.ours, strict=True)
    cells = [f"{ratio:.2f} ({cost.seconds * 1e3:.2f} ms)" for ratio, cost in times]
    cells += [f"{ratio:.1f}" for ratio in result.ratios("memory")]
    return f"| {result.name} | {' | '.join(cells)} |"


def report(results: list[Result]) -> None:
    compared = sorted((result for result in results if result.theirs), key=Result.excess, reverse=True)
    print("| Case | Time | At ten times the size | Memory | At ten times the size |\n|---|---|---|---|---|")
    print(*map(row, compared), sep="\n", end="\n\n")
    for result in results:
        if not result.theirs:
            times = " and ".join(f"{cost.seconds * 1e3:.2f}" for cost in result.ours)
            print(f"- The CPU provider has no kernel for {result.name}, which took {times} ms.")
    if compared:
        over = sum(result.excess() > 1 for result in compared)
        median = statistics.median(ratio for result in compared for ratio in result.ratios("seconds"))
        print(
            f"\n{over} of {len(compared)} cases ({over / len(compared):.1%}) take over {MOST_TIME} times the "
            f"time or {MOST_MEMORY} times the memory. The median time is {median:.2f}."
        )
    growing = [result.name for result in results if result.outgrows_its_job()]
    print(f"Growing faster than their job: {'; '.join(growing) or 'none'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it measures memory through Linux's /proc")
    chosen = [index for index, case in enumerate(CASES) if re.search(args.only, case.name)]
    if not chosen:
        parser.error(f"no case matches {args.only!r}")
    os.environ["RAYON_NUM_THREADS"] = "1"
    results = []
    failures = []
    for index in chosen:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                results.append(process.submit(measure, index).result())
            except Exception as error:
                failures.append(f"{CASES[index].name} failed: {error}")
    report(results)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
