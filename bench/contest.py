"""Times one workload on this provider and on the CPU provider, each in a process of its own."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import openvino_peer
import ort_mlx
from ort_mlx.cli.model import clear_accuracy_levels
from ort_mlx.cli.process import peak_resident_bytes
from support import harness
from workloads import GENERATED, REAL, Run, Workload

# Of the largest magnitude in the answer.
TOLERANCE = 2e-3
LEAST_INT8_COSINE = 0.99


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    offline: bool
    quick: bool

    def workloads(self) -> dict[str, Workload]:
        return GENERATED if self.offline else REAL

    def workload(self, name: str) -> Workload:
        return self.workloads()[name]


# Ours, then the CPU provider's.
Pair = Sequence[float]


@dataclass
class Result:
    title: str
    load: Pair
    first: Pair
    warm: Pair
    peak: Pair
    growth: Pair
    new_shape: float | None = None
    tenfold: Pair | None = None
    beside_openvino: Pair | None = None


def open_session(model: Path, device: str | None, threads: int) -> Any:
    """On the CPU provider, unless there is a device."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Its threads would otherwise spin on into the other side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if device:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        ort_mlx.append_to_session_options(options, {"device": device})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def exact_session(model: Path) -> Any:
    """The CPU provider, without its leave to round activations to 8 bits."""
    proto = onnx.load(model)
    clear_accuracy_levels(proto)
    return harness.cpu_session(proto)


def agrees(got: Any, want: Any, is_int8: bool) -> bool:
    if got.shape != want.shape:
        return False
    if is_int8:
        return bool(np.vdot(got, want) >= LEAST_INT8_COSINE * np.linalg.norm(got) * np.linalg.norm(want))
    return bool(np.abs(got - want).max() <= TOLERANCE * np.abs(want).max())


def check(title: str, got: Any, want: Any, is_int8: bool = False) -> None:
    if not agrees(got, want, is_int8):
        sys.exit(f"{title}: the answers differ")


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_turns(timers: Sequence[Callable[[], float]], duration: float, least_rounds: int) -> Pair:
    """Each timer's median."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + duration
    while len(rounds) < least_rounds or time.perf_counter() < end:
        rounds.append([timer() for timer in timers])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


class Side:
    """Lives in a worker process."""

    def load(self, settings: Settings, name: str, model: Path, device: str | None) -> float:
        self.driver = settings.workload(name).driver
        self.idle_bytes = peak_resident_bytes()
        start = time.perf_counter()
        self.session = open_session(model, device, settings.threads)
        return time.perf_counter() - start

    def load_in_openvino(self, settings: Settings, name: str, model: Path) -> bool:
        """Whether it can run the model."""
        self.driver = settings.workload(name).driver
        try:
            self.session = openvino_peer.Session(model, settings.threads)
            self.first()
        except RuntimeError:
            return False
        return True

    def first(self, scale: int = 1, less: int = 0) -> float:
        self.run = self.driver(self.session, scale, less)
        return seconds(self.run)

    def again(self) -> float:
        return seconds(self.run)

    def answer(self) -> Any:
        return self.run()

    def memory(self) -> Pair:
        return peak_resident_bytes(), peak_resident_bytes() - self.idle_bytes


SIDE = Side()


def serve(method: str, *arguments: Any) -> Any:
    return getattr(SIDE, method)(*arguments)


def ask(worker: ProcessPoolExecutor, method: str, *arguments: Any) -> Any:
    return worker.submit(serve, method, *arguments).result()


def measure(settings: Settings, name: str) -> Result:
    workload = settings.workload(name)
    model = workload.model()
    exact = exact_session(model)
    with ExitStack() as stack:
        starts = []
        for _ in range(1 if settings.quick else 3):
            stack.close()
            spawn = multiprocessing.get_context("spawn")
            workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2)]
            for started in [worker.submit(peak_resident_bytes) for worker in workers]:
                started.result()
            sides = zip(workers, [settings.device, None], strict=True)
            starts.append(
                [(ask(one, "load", settings, name, model, on), ask(one, "first")) for one, on in sides]
            )
        load, first = np.median(starts, 0).T.tolist()
        ours = workers[0]
        timers = [partial(ask, worker, "again") for worker in workers]

        check(workload.title, ask(ours, "answer"), workload.driver(exact, 1, 0)(), workload.is_int8)
        warm = in_turns(timers, 2 if settings.quick else 5, 5)
        peak, growth = zip(*(ask(one, "memory") for one in workers), strict=True)
        result = Result(workload.title, load, first, warm, peak, growth)
        if openvino_peer.is_installed() and not workload.binds_caches:
            with ProcessPoolExecutor(1, spawn) as peer:
                if ask(peer, "load_in_openvino", settings, name, model):
                    result.beside_openvino = in_turns([timers[0], partial(ask, peer, "again")], 2, 5)
        if workload.has_other_shapes:
            costs = [ask(ours, "first", 1, less) / ask(ours, "again") for less in range(1, 6)]
            result.new_shape = statistics.median(costs)
        if not settings.quick:
            for worker in workers:
                ask(worker, "first", 10)
            check(workload.title, ask(ours, "answer"), workload.driver(exact, 10, 0)(), workload.is_int8)
            result.tenfold = in_turns(timers, 2, 1)
    return result
