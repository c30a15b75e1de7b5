"""`ort-mlx explain`: runs the model once under a trace, and reports the facts in it."""

import argparse
import json
from collections import Counter
from pathlib import Path

from .. import counters, memory_stats, reset_peak_memory
from . import inputs, sessions
from .console import (
    Report,
    RunError,
    counted,
    input_lines,
    node_label,
    one_line,
    operator_name,
    progress,
    size,
    table,
)
from .model import load, warn_of_unmatched_exclusions


def suggested_limit(weight_bytes: int, peak_bytes: int) -> int:
    """A tenth more than the peak leaves room for scalars and for pages that are not full."""
    return weight_bytes + peak_bytes + peak_bytes // 10


MOST_LISTED = 10


def run(arguments: argparse.Namespace) -> Report:
    if arguments.plot:
        from . import plot  # before the long work, in case matplotlib is missing

    model = load(arguments.model)
    failure = None
    try:
        feed, described = inputs.prepare(model, arguments)
    except inputs.NeedsInputs as error:
        feed = {}
        described = []
        failure = str(error)
    options = dict(arguments.option)
    trace = Path(options.get("trace") or arguments.scratch / "trace.json")
    with progress("Loading the model on MLX"):
        session = sessions.open_mlx(arguments.model, options | {"trace": str(trace)})
    warn_of_unmatched_exclusions(model, session, options)
    del model
    weights = memory_stats()["active_bytes"]
    before = counters()
    reset_peak_memory()
    if not failure:
        try:
            with inputs.running("Running it", described):
                sessions.run(session, feed)
        except RunError as error:
            failure = str(error)
    events = json.loads(trace.read_bytes())

    def facts(name: str) -> list[Report]:
        return [event["args"] for event in events if event["name"] == name]

    taken, left = sessions.placement(session)
    plans = facts("memory plan")
    # What a partition's run did replaces what was planned for it. One in a branch not taken has no run.
    runs = {plan["partition"]: plan for plan in plans}
    partitions = [planned | runs.get(planned["partition"], {}) for planned in facts("partition")]
    has_bodies = any(partition["has_bodies"] for partition in partitions)
    read_backs = [node for partition in partitions for node in partition["read_backs"]]
    largest = max(plans, key=lambda plan: plan["peak_bytes"], default={})
    peak = largest.get("peak_bytes", 0)
    measured = max(memory_stats()["peak_bytes"] - weights, 0)
    # The plan does not look inside branches and loops.
    needed = max(peak, measured if has_bodies else 0)
    report = {
        "inputs": described,
        "nodes_on_mlx": taken,
        "nodes_elsewhere": len(left),
        "partitions": [{key: one[key] for key in ("nodes", "steps", "host_steps")} for one in partitions],
        "refusals": _by_reason(facts("refusal"), set(left)),
        "rewrites": dict(sum((Counter(one["rewrites"]) for one in partitions), Counter()).most_common()),
        "read_backs": read_backs,
        "kernels": counters()["kernels"] - before["kernels"],
        "memory": {
            "weight_bytes": weights,
            "peak_bytes": peak,
            "peak_node": largest.get("peak_node"),
            "is_lower_bound": any(plan["is_lower_bound"] for plan in plans),
            "unreused_bytes": sum(plan["unreused_bytes"] for plan in plans),
            "view_bytes": sum(plan["view_bytes"] for plan in plans),
            "measured_peak_bytes": measured,
            "depends_on_data": has_bodies or bool(read_backs),
            "suggested_limit_bytes": suggested_limit(weights, needed),
        },
    }
    if failure:
        # What was learnt at load still holds.
        return report | {"kernels": None, "memory": None, "error": failure}
    if arguments.plot:
        with progress(f"Drawing {arguments.plot}"):
            plot.draw(plans, arguments.label, arguments.plot)
    return report


def _by_reason(refusals: list[Report], left: set[str]) -> list[Report]:
    """ONNX Runtime may offer a node twice, or expand a refused one into nodes that MLX takes."""
    groups: dict[str, dict[str, Report]] = {}
    for refusal in refusals:
        if refusal["node"]["op_type"] in left:
            groups.setdefault(refusal["reason"], {})[json.dumps(refusal["node"])] = refusal["node"]
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    return [{"reason": reason, "nodes": list(nodes.values())} for reason, nodes in ranked]


def _abridged(lines: list[str]) -> list[str]:
    hidden = len(lines) - MOST_LISTED
    return [*lines[:MOST_LISTED], f"  and {hidden} more (see --json)"] if hidden > 1 else lines or ["  none"]


def render(report: Report) -> str:
    taken = report["nodes_on_mlx"]
    partitions = report["partitions"]
    memory = report["memory"]
    lines = input_lines(report["inputs"])
    summary = f"MLX runs {taken} of {taken + report['nodes_elsewhere']} nodes"
    summary += f", in {counted(len(partitions), 'partition')}"
    lines.append(
        f"{summary}, with {counted(report['kernels'], 'kernel')} for these inputs" if memory else summary
    )
    if partitions:
        rows = [
            (
                f"{n}:",
                *(counted(one[f"{kind}s"], kind) for kind in ("node", "step")),
                f"{one['host_steps']} on the host",
            )
            for n, one in enumerate(partitions)
        ]
        lines += _abridged(table(rows))
    lines += ["", "Refusals (these nodes run on another provider)"]
    for group in report["refusals"]:
        operators = Counter(map(operator_name, group["nodes"])).most_common()
        lines.append(f"  {one_line(group['reason'])}")
        listed = one_line(", ".join(f"{op_type} x{count}" for op_type, count in operators))
        lines.append(f"    {listed}; first {node_label(group['nodes'][0])}")
    lines += [] if report["refusals"] else ["  none"]
    lines += ["", "Rewrites", *(table(list(report["rewrites"].items())) or ["  none"])]
    lines += ["", "Read-backs (the host waits for these nodes' results)"]
    lines += _abridged(
        [f"  {node_label(node)}, for {node_label(node['needed_by'])}" for node in report["read_backs"]]
    )
    if partitions and memory:
        place = f"at {node_label(memory['peak_node'])}" if memory["peak_node"] else ""
        figures = [
            ("Weights", size(memory["weight_bytes"]), ""),
            ("Planned peak", size(memory["peak_bytes"]), place),
            ("With no reuse", size(memory["unreused_bytes"]), ""),
            ("Saved by views", size(memory["view_bytes"]), ""),
            ("Measured peak", size(memory["measured_peak_bytes"]), "beside the weights, with queued work"),
        ]
        lines += ["", "Memory", *table(figures)]
        lines.append(
            f"  Suggested budget for inputs this large: memory_limit_bytes={memory['suggested_limit_bytes']}"
        )
        if memory["is_lower_bound"]:
            lines.append(
                "  The planned peak is a lower bound: it leaves out bodies and MLX's own temporaries."
            )
        if memory["depends_on_data"]:
            lines.append("  Sizes may depend on the inputs' values too, so try real ones with --inputs.")
    return "\n".join(lines)
