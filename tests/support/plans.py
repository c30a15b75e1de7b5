"""Compares a run's planned peak with what it takes under the limit that follows from the plan."""

import json
from pathlib import Path

import ort_mlx
from ort_mlx.cli.explain import suggested_limit
from support.harness import mlx_session


def planned_and_measured(model, feed, device, trace, config=None):
    """The two peaks, and whether the plan is a lower bound. It sets the process's memory limit."""
    session = mlx_session(model, device, config, trace=trace, memory_limit_bytes=1 << 40)
    weights = ort_mlx.memory_stats()["active_bytes"]
    session.run(None, feed)
    events = json.loads(Path(trace).read_bytes())
    plan = next(event["args"] for event in events if event["name"] == "memory plan")
    planned = plan["peak_bytes"]
    del session
    session = mlx_session(model, device, config, memory_limit_bytes=suggested_limit(weights, planned))
    ort_mlx.reset_peak_memory()
    for _ in range(3):
        session.run(None, feed)
    return planned, ort_mlx.memory_stats()["peak_bytes"] - weights, plan["is_lower_bound"]
