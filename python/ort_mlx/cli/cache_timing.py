"""Times a decoder's step with its key-value caches wrapped, and with the rows in use copied.

Under Metal's rules the provider copies a cache if the run before left most of it unused. So an untimed
step before each timed one chooses the way, and the bytes copied confirm it.
"""

import statistics
import time
from typing import NamedTuple

import numpy as np

from .. import counters
from . import selftest, sessions
from .console import Report
from .sessions import Edited, Feed

GRAPH = """(float[1, 1, 512] q, float[1, 1, 256] k, float[1, 1, 256] v, float[1, 4, P, 64] keys,
            float[1, 4, P, 64] values, int32[1] last, int32 total)
    => (float[] y, float[] new_keys, float[] new_values) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 8, kv_num_heads = 4>(
            q, k, v, keys, values, last, total) }"""
CAPACITY = 8192
# A short conversation, and the most that the provider would copy.
ROWS_IN_USE = (128, CAPACITY // 4)
REPEATS = 7


class _Step(NamedTuple):
    seconds: float
    copied_bytes: int


class _Decoder:
    def __init__(self, options: dict[str, str]) -> None:
        self.session = sessions.open_mlx(Edited(selftest.parse(GRAPH).SerializeToString()), options)
        empty = np.zeros((1, 4, CAPACITY, 64), np.float32)
        self.caches = {name: selftest.placed(empty, 0) for name in ("keys", "values")}

    def step(self, rows: int) -> _Step:
        feed: Feed = {
            name: np.ones((1, 1, width), np.float32) for name, width in (("q", 512), ("k", 256), ("v", 256))
        }
        feed |= {"last": np.array([rows - 1], np.int32), "total": np.array(rows, np.int32)}
        binding = selftest.bind_caches(self.session, feed, self.caches)
        before = counters()["copied_bytes"]
        start = time.perf_counter()
        self.session.run_with_iobinding(binding)
        return _Step(time.perf_counter() - start, counters()["copied_bytes"] - before)

    def step_after(self, rows_before: int, rows: int) -> _Step:
        self.step(rows_before)
        return self.step(rows)


def measure(options: dict[str, str]) -> list[Report]:
    """Empty on a device that treats its caches only one way."""
    decoder = _Decoder(options)
    timings: list[Report] = []
    for rows in ROWS_IN_USE:
        wrapped = []
        copied = []
        for _ in range(REPEATS):
            wrapped.append(decoder.step_after(CAPACITY, rows))
            copied.append(decoder.step_after(rows, rows))
            if copied[-1].copied_bytes <= wrapped[-1].copied_bytes:
                return timings
        timings.append(
            {
                "rows_in_use": rows,
                "capacity": CAPACITY,
                "cache_bytes": sum(cache.nbytes for cache in decoder.caches.values()),
                "wrapped_seconds": statistics.median(step.seconds for step in wrapped),
                "copied_seconds": statistics.median(step.seconds for step in copied),
                "copied_bytes": copied[-1].copied_bytes,
            }
        )
    return timings
