"""Draws a profile: the costliest operators, and below them the costliest nodes."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .console import Report, counted, milliseconds, one_line, operator_name
from .plot import BUFFER, INK, VIEW, save, shortened

MLX, CPU, REFUSED = BUFFER, "#b5b5b5", VIEW
MOST_BARS = 10


def draw(report: Report, title: str, path: Path) -> None:
    operators = report["operators"][:MOST_BARS]
    nodes = report["nodes"][:MOST_BARS]
    figure = Figure(figsize=(13, 2.6 + 0.36 * (len(operators) + len(nodes))), layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=(len(operators), len(nodes)))
    whole = report["whole"]
    heading = f"{one_line(title)}: {milliseconds(whole['seconds'])} with MLX"
    if whole["cpu_seconds"]:
        heading += f", {milliseconds(whole['cpu_seconds'])} on the CPU provider"
    figure.suptitle(heading, x=0.01, ha="left", fontsize=15, weight="bold", parse_math=False)

    total = report["sum"]["seconds"]
    _bars(upper, operators, [f"{operator_name(row)} x{row['nodes']}" for row in operators], total)
    upper.set_title(
        f"The costliest of {counted(len(report['operators']), 'operator')}", loc="left", color=INK
    )
    _bars(lower, nodes, [f"{shortened(row['name'])} ({row['op_type']})" for row in nodes], total)
    lower.set_title(f"The costliest of {counted(len(report['nodes']), 'node')}", loc="left", color=INK)
    lower.set_xlabel(
        f"Milliseconds. Each node ran alone, with nothing fused, and they add up to {milliseconds(total)}"
    )
    keys = [Patch(color=MLX, label="MLX"), Patch(color=CPU, label="CPU provider")]
    if report["sum"]["nodes_elsewhere"]:
        keys.append(Patch(color=REFUSED, label="Refused by MLX, wholly or in part"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    save(figure, path)


def _bars(axes: Axes, rows: list[Report], names: list[str], total: float) -> None:
    places = range(len(rows))
    colours = [REFUSED if row.get("nodes_elsewhere") or row.get("on_mlx") is False else MLX for row in rows]
    ours = axes.barh(
        [place - 0.2 for place in places], [1e3 * row["seconds"] for row in rows], 0.4, color=colours
    )
    axes.barh(
        [place + 0.2 for place in places], [1e3 * (row["cpu_seconds"] or 0) for row in rows], 0.4, color=CPU
    )
    notes = [f"{row['seconds'] / (total or 1):.0%}, {counted(row['kernels'], 'kernel')}" for row in rows]
    axes.bar_label(ours, notes, padding=4, color=INK, fontsize=9)
    axes.set_yticks(places, [one_line(name) for name in names], parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.16)
    axes.set_xlim(left=0)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
