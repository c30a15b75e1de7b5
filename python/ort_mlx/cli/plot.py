"""Draws the memory plan: the bytes in use at each step, and below that each root buffer's lifetime."""

import bisect
import itertools
import math
import warnings
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from .console import CommandError, Report, counted, failing_as, node_label, one_line, size

BUFFER, VIEW, PEAK, INK = "#4c86b8", "#f2a900", "#c8362b", "#444444"
# Smaller buffers, as a share of the peak, would only be noise.
LEAST_SHARE = 1 / 1024
MOST_NAMED = 6
LONGEST_NAME = 56


def draw(plans: list[Report], title: str, path: Path) -> None:
    """The partitions follow each other, in the order in which they ran."""
    step_bytes: list[int] = []
    buffers: list[Report] = []
    starts = []
    for plan in plans:
        starts.append(start := len(step_bytes))
        step_bytes += plan["step_bytes"]
        for buffer in plan["buffers"]:
            buffers.append(
                _shifted(buffer, start) | {"views": [_shifted(one, start) for one in buffer["views"]]}
            )
    if not any(step_bytes):
        raise CommandError("there is nothing to plot, because MLX allocates no buffer for this model")
    peak = max(step_bytes)
    peak_step = step_bytes.index(peak)
    peak_node = max(plans, key=lambda plan: plan["peak_bytes"])["peak_node"]

    edges = _edges(len(step_bytes), buffers)
    middle = (edges[peak_step] + edges[peak_step + 1]) / 2
    scratch = peak - sum(one["bytes"] for one in buffers if one["first"] <= peak_step <= one["last"])

    figure = Figure(figsize=(13, 9), layout="constrained")
    total, lives, names = figure.subplots(3, height_ratios=(2, 4, 1))
    total.sharex(lives)
    total.tick_params(labelbottom=False)
    heading = f"{one_line(title)}: activations peak at {size(peak)}"
    figure.suptitle(heading, x=0.01, ha="left", fontsize=15, weight="bold", parse_math=False)
    place = f"in step {peak_step}, {node_label(peak_node)}"
    place += f", whose scratch is {size(scratch)} of that" if scratch > 0 else ""
    total.set_title(place, loc="left", color=PEAK, parse_math=False)
    _draw_total(total, step_bytes, edges)
    total.plot(middle, peak, "o", color=PEAK)
    largest = _largest(buffers, peak, peak_step)
    _draw_lifetimes(lives, buffers, peak, peak_step, edges)
    _name_buffers(names, largest, peak_step)
    for axes in (total, lives):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
        axes.set_axisbelow(True)
        axes.axvline(middle, color=PEAK, linewidth=0.8, linestyle="--", zorder=1)
        for start in starts[1:]:
            axes.axvline(edges[start], color="#bbbbbb", linewidth=0.8, zorder=0)
    lives.set_xlim(-0.01, 1.01)
    ticks = sorted({min(bisect.bisect(edges, tenth / 10), len(step_bytes)) - 1 for tenth in range(11)})
    lives.set_xticks([(edges[step] + edges[step + 1]) / 2 for step in ticks], list(map(str, ticks)))
    parted = "; grey lines part the partitions" if starts[1:] else ""
    lives.set_xlabel(f"Step (those that allocate more are wider{parted})")
    keys = [
        Patch(color=BUFFER, label="Root buffer, from its first step to its last"),
        Patch(color=PEAK, label="Live at the peak"),
        Line2D([], [], color=VIEW, linewidth=2.5, label="A view of it is in use"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with failing_as(f"cannot write {path}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=120, format=path.suffix[1:] or "png")


def shortened(name: str) -> str:
    """Exporters' names are paths, whose ends say the most."""
    return name if len(name) <= LONGEST_NAME else f"...{name[3 - LONGEST_NAME :]}"


def _shifted(life: Report, steps: int) -> Report:
    return life | {"first": life["first"] + steps, "last": life["last"] + steps}


def _edges(steps: int, buffers: list[Report]) -> list[float]:
    """Where each step starts, from 0 to 1. Even steps would give most of the page to shape arithmetic."""
    allocated = [0] * steps
    for buffer in buffers:
        allocated[buffer["first"]] += buffer["bytes"]
    widths = [math.sqrt(count) for count in allocated]
    least = max(sum(widths), 1) / steps / 6
    edges = list(itertools.accumulate((width + least for width in widths), initial=0.0))
    return [edge / edges[-1] for edge in edges]


def _largest(buffers: list[Report], peak: int, peak_step: int) -> list[Report]:
    """Numbers those live at the peak first, since they decide it, and then others of the largest."""
    shown = [buffer for buffer in buffers if buffer["bytes"] >= peak * LEAST_SHARE]
    shown.sort(key=lambda one: (-one["bytes"], not one["first"] <= peak_step <= one["last"]))
    at_peak = [one for one in shown if one["first"] <= peak_step <= one["last"]][: MOST_NAMED // 2]
    others = [one for one in shown if all(one is not named for named in at_peak)]
    largest = [*at_peak, *others][:MOST_NAMED]
    for number, buffer in enumerate(largest, 1):
        buffer["number"] = number
    return largest


def _name_buffers(axes: Axes, largest: list[Report], peak_step: int) -> None:
    axes.set_axis_off()
    axes.set_title("The largest buffers, and the nodes that make them", loc="left", color=INK)
    for index, buffer in enumerate(largest):
        node = node_label(buffer["node"] | {"name": shortened(buffer["node"]["name"])})
        colour = PEAK if buffer["first"] <= peak_step <= buffer["last"] else BUFFER
        column, row = divmod(index, MOST_NAMED // 2)
        text = f"{buffer['number']}  {size(buffer['bytes'])}  {node}"
        axes.text(
            column / 2,
            0.85 - row / 3,
            text,
            color=colour,
            fontsize=8.5,
            va="top",
            parse_math=False,
            in_layout=False,
        )


def _draw_total(axes: Axes, step_bytes: list[int], edges: list[float]) -> None:
    peak = max(step_bytes)
    axes.stairs(step_bytes, edges, fill=True, color=BUFFER, alpha=0.35)
    axes.stairs(step_bytes, edges, color=BUFFER, linewidth=0.8)
    axes.set_yticks([peak * quarter / 4 for quarter in range(5)])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda count, _: size(count)))
    axes.set(ylim=(0, peak * 1.08), ylabel="In use, with scratch")


def _draw_lifetimes(axes: Axes, buffers: list[Report], peak: int, peak_step: int, edges: list[float]) -> None:
    """A band for each power of two, with a lane for each buffer of that size that is live at once."""
    shown = [buffer for buffer in buffers if buffer["bytes"] >= peak * LEAST_SHARE]
    bands: dict[int, list[Report]] = {}
    for buffer in shown:
        bands.setdefault((buffer["bytes"] - 1).bit_length(), []).append(buffer)
    floor = 0.0
    ticks = {}
    for _, members in sorted(bands.items()):
        ends: list[float] = []
        lanes = []
        for buffer in members:
            lane = next((lane for lane, end in enumerate(ends) if end <= buffer["first"]), len(ends))
            ends[lane : lane + 1] = [buffer["last"] + 1]
            lanes.append(lane)
        # A band of many lanes, such as a decoder's caches, gets thinner ones.
        pitch = min(1.0, 8 / len(ends))
        rows = [floor + lane * pitch for lane in lanes]
        colours = [PEAK if one["first"] <= peak_step <= one["last"] else BUFFER for one in members]
        for colour in (BUFFER, PEAK):
            bars = [(row, one) for row, one, own in zip(rows, members, colours, strict=True) if own == colour]
            _bars(axes, bars, 0.8 * pitch, edges, colour)
        for row, one, colour in zip(rows, members, colours, strict=True):
            if "number" in one:
                middle = (edges[one["first"]] + edges[one["last"] + 1]) / 2
                badge = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "edgecolor": colour}
                axes.text(
                    middle,
                    row + 0.4 * pitch,
                    str(one["number"]),
                    ha="center",
                    va="center",
                    size=8,
                    bbox=badge,
                )
        views = [(row, view) for row, one in zip(rows, members, strict=True) for view in one["views"]]
        _bars(axes, views, 0.3 * pitch, edges, VIEW)
        low, high = (size(pick(one["bytes"] for one in members)) for pick in (min, max))
        label = high if low == high else f"{low} to {high}"
        ticks[floor + len(ends) * pitch / 2] = f"{label} ({len(members)})"
        floor += len(ends) * pitch + 0.8
        axes.axhline(floor - 0.5, color="#dddddd", linewidth=0.8)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0, grid_alpha=0)
    axes.set_ylim(-0.5, max(floor - 0.5, 1))
    hidden = len(buffers) - len(shown)
    omitted = f" ({hidden} below {size(peak * LEAST_SHARE)} are left out)" if hidden else ""
    axes.set_title(
        f"Lifetimes of {counted(len(shown), 'root buffer')}, by size{omitted}", loc="left", color=INK
    )


def _bars(
    axes: Axes, lives: list[tuple[float, Report]], height: float, edges: list[float], colour: str
) -> None:
    rows: dict[float, list[tuple[float, float]]] = {}
    for row, life in lives:
        start = edges[life["first"]]
        end = edges[life["last"] + 1]
        # Even a short life stays visible, and apart from the next in its lane.
        rows.setdefault(row, []).append((start, max(end - start - 0.001, 0.001)))
    for row, spans in rows.items():
        axes.broken_barh(spans, (row, height), facecolor=colour, linewidth=0, zorder=2)
