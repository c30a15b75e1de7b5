"""Times SmolLM2-135M beside mlx-lm, and at two cache capacities. See docs/llm.md.

The two sides take turns, and each figure is the least of its repeats.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import ort_mlx
from support import decoding, harness, zoo

Timer = Callable[[list[int], bool], float]


class Ours:
    def __init__(self, session: Any, capacity: int) -> None:
        self.sequence = decoding.Decoding(session, capacity)
        self.steps: list[dict[str, int]] = []

    def __call__(self, tokens: list[int], restart: bool) -> float:
        if restart:
            self.sequence.rewind(0)
        with harness.counting() as moved:
            start = time.perf_counter()
            self.sequence.step([tokens])
            seconds = time.perf_counter() - start
        if not restart:
            self.steps.append(moved)
        return seconds


class MlxLm:
    """mlx-lm, in a process and an environment of its own."""

    def __init__(self, precision: str, device: str) -> None:
        source = snapshot_download(zoo.SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
        worker = Path(__file__).with_name("mlx_lm_worker.py")
        command = [zoo.tools("mlx-lm"), worker, source, precision, device, ort_mlx.library_path()]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.building: list[float] = []

    def __call__(self, tokens: list[int], restart: bool) -> float:
        assert self.process.stdin and self.process.stdout
        print(json.dumps([tokens, restart]), file=self.process.stdin, flush=True)
        seconds, building = json.loads(self.process.stdout.readline())
        if not restart:
            self.building.append(building * 1e3)
        return float(seconds)


def race(timers: list[Timer], prompt: int, steps: int, repeats: int) -> tuple[list[float], list[float]]:
    """Each timer's best prefill and best step, in milliseconds."""
    prefills = []
    decodes = []
    for _ in range(repeats):
        prefills.append([timer(list(range(1000, 1000 + prompt)), True) for timer in timers])
        decodes += [[timer([2000 + step], False) for timer in timers] for step in range(steps)]
    prefill, decode = ([1e3 * min(one) for one in zip(*rows, strict=True)] for rows in (prefills, decodes))
    return prefill, decode


def report(what: str, names: tuple[str, str], times: list[float]) -> None:
    print(f"{what:22} {names[0]} {times[0]:.1f} ms, {names[1]} {times[1]:.1f} ms: {times[0] / times[1]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["mlx-lm", "capacity"])
    parser.add_argument("--precision", choices=["int4", "fp32"], default="int4")
    parser.add_argument("--device", choices=harness.DEVICES, default=harness.DEVICES[-1])
    parser.add_argument("--prompt", type=int, default=128, help="tokens in the prompt, beside mlx-lm")
    parser.add_argument("--steps", type=int, default=32, choices=range(1, 49), metavar="1..48")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    session = harness.mlx_session(zoo.smollm2_genai(args.precision) / "model.onnx", args.device)
    ours = Ours(session, 8192)
    host_times = {}
    print(f"SmolLM2-135M, {args.precision}, on {args.device}")
    if args.comparison == "capacity":
        _, decode = race([ours, Ours(session, 64)], 16, args.steps, args.repeats)
        report("A step at capacity", ("8192", "64"), decode)
    else:
        theirs = MlxLm(args.precision, args.device)
        prefill, decode = race([ours, theirs], args.prompt, args.steps, args.repeats)
        host_times["mlx-lm's, with them"] = theirs.building
        report(f"Prefill of {args.prompt} tokens", ("ours", "mlx-lm"), prefill)
        report("A step", ("ours", "mlx-lm"), decode)
    totals = [step["build_nanoseconds"] / 1e6 for step in ours.steps]
    own = [(step["build_nanoseconds"] - step["expansion_nanoseconds"]) / 1e6 for step in ours.steps]
    for what, times in ({"Our host time a step": own, "With CPU expansions": totals} | host_times).items():
        print(f"{what:22} {min(times):.2f} ms, median {statistics.median(times):.2f} ms")


if __name__ == "__main__":
    main()
