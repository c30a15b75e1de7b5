"""Times a small streaming session beside a large run, and what the large run pays for that."""

import argparse
import statistics
import threading
import time
from collections.abc import Iterator

import numpy as np
import onnx

import generated
from contest import Settings, open_session, seconds
from support import harness, zoo
from workloads import Run

FRAME_SECONDS = 0.032
ROUND_SECONDS = 3
ROUNDS = 2
# Longer than the provider expects a small session to come back.
PAUSE_SECONDS = 1.1


def of_one_node(name: str, node: tuple[onnx.ModelProto, dict[str, np.ndarray]], settings: Settings) -> Run:
    model, feed = node
    session = open_session(generated.saved(name, lambda: model), settings.device, settings.threads)
    return lambda: session.run(None, feed)


def small_run(settings: Settings) -> Run:
    if settings.offline:
        operands = [harness.rand(1, 1, 128), harness.rand(1, 512, 128), harness.rand(1, 512, 128)]
        return of_one_node("lstm-step", harness.node_model("LSTM", operands, hidden_size=128), settings)
    session = open_session(zoo.silero_vad(), settings.device, settings.threads)
    feed = {
        "input": harness.rand(1, 576),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": harness.i64(16000),
    }
    return lambda: session.run(None, feed)


def large_runs(settings: Settings) -> Iterator[tuple[str, Run]]:
    whisper = settings.workload("whisper")
    yield (
        whisper.title,
        whisper.driver(open_session(whisper.model(), settings.device, settings.threads), 1, 0),
    )
    operands = [harness.rand(20000, 1, 32), harness.rand(1, 128, 32), harness.rand(1, 128, 32) / 8]
    lstm = harness.node_model("LSTM", operands, hidden_size=32)
    yield "An LSTM of 20,000 steps", of_one_node("lstm", lstm, settings)
    attention = harness.node_model("Attention", [harness.rand(1, 4, 8192, 64)] * 3, opset=23)
    yield "Attention over 8,192 tokens", of_one_node("attention", attention, settings)


def repeated(run: Run) -> list[float]:
    end = time.perf_counter() + ROUND_SECONDS
    times = [seconds(run)]
    while time.perf_counter() < end:
        times.append(seconds(run))
    return times


def beside(small: Run, large: Run) -> tuple[list[float], list[float]]:
    """The small session's times, and the large one's."""
    frames: list[float] = []
    is_over = threading.Event()

    def stream() -> None:
        while not is_over.is_set():
            frames.append(seconds(small))
            is_over.wait(max(FRAME_SECONDS - frames[-1], 0))

    for _ in range(3):
        small()
    thread = threading.Thread(target=stream)
    thread.start()
    times = repeated(large)
    is_over.set()
    thread.join()
    return frames, times


def measure(settings: Settings) -> Iterator[str]:
    small = small_run(settings)
    name = "A small LSTM" if settings.offline else "Silero VAD"
    yield f"| {name}, every 32 ms, beside | Median | 99th percentile | The large run, over itself alone |"
    yield "|---|---|---|---|"
    for title, large in large_runs(settings):
        large()
        alone = []
        frames = []
        shared = []
        for _ in range(ROUNDS):
            time.sleep(PAUSE_SECONDS)
            alone += repeated(large)
            small_times, large_times = beside(small, large)
            frames += small_times
            shared += large_times
        median, worst = np.percentile(frames, [50, 99]) * 1e3
        slowdown = statistics.median(shared) / statistics.median(alone)
        yield f"| {title} | {median:.1f} ms | {worst:.1f} ms | {slowdown:.2f} |"
    yield ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=harness.DEVICES, default="gpu" if "gpu" in harness.DEVICES else "cpu"
    )
    for line in measure(Settings(parser.parse_args().device, threads=1, offline=False, quick=False)):
        print(line, flush=True)
