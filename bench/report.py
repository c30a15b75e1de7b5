"""The benchmark's results as Markdown and a plot."""

import platform
import re
import subprocess
import sys
from html import escape
from pathlib import Path

import onnxruntime

from contest import Pair, Result, Settings

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PLOT = PAGE.with_suffix(".svg")
COLUMNS = ["Model", "Warm run", "Ten times the size", "Load", "First run", "Load and first run", "New shape"]
COLUMNS += ["Peak RSS", "Its growth", "Over OpenVINO"]
HEADER = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"


def ratio(pair: Pair | None) -> str:
    return f"{pair[0] / pair[1]:.2f}" if pair else "-"


def timed(pair: Pair) -> str:
    return f"**{ratio(pair)}** ({pair[0] * 1e3:.1f} ms)"


def row(result: Result) -> str:
    start = [load + first for load, first in zip(result.load, result.first, strict=True)]
    cells = [
        result.title,
        timed(result.warm),
        *map(ratio, [result.tenfold, result.load, result.first, start]),
    ]
    cells.append(f"{result.new_shape:.2f}" if result.new_shape else "-")
    cells += [f"{ratio(pair)} ({pair[0] / 2**20:.0f} MiB)" for pair in (result.peak, result.growth)]
    cells.append(ratio(result.beside_openvino))
    return f"| {' | '.join(cells)} |"


def setting(settings: Settings) -> str:
    if sys.platform == "darwin":
        processor = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    else:
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor = named[1] if named else "An unnamed processor"
    return (
        f"{processor}, {platform.system()} {platform.machine()}, `device={settings.device}`, "
        f"{settings.threads} threads on each side, ONNX Runtime {onnxruntime.__version__}."
    )


def plot(results: list[Result]) -> str:
    """A bar for each warm ratio, against a line at the CPU provider's time."""
    ratios = [result.warm[0] / result.warm[1] for result in results]
    left = 220
    unit = 360 / max(1, *ratios)
    bottom = 34 + 26 * len(results)
    bars = "".join(
        f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{escape(result.title)}</text>'
        f'<rect x="{left}" y="{top}" width="{value * unit:.0f}" height="18" fill="#3b78b8"/>'
        f'<text x="590" y="{top + 14}">{value:.2f}</text>\n'
        for top, result, value in zip(range(34, bottom, 26), results, ratios, strict=True)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{bottom + 24}" font-size="13" '
        'font-family="sans-serif">\n<rect width="100%" height="100%" fill="white"/>\n'
        '<text x="320" y="20" text-anchor="middle" font-weight="bold">'
        f"Warm time over the CPU provider's (shorter is faster)</text>\n{bars}"
        f'<path d="M{left + unit:.0f} 28V{bottom}" stroke="black" stroke-dasharray="4"/>\n'
        f'<text x="{left + unit:.0f}" y="{bottom + 15}" text-anchor="middle">CPU provider</text>\n</svg>\n'
    )


def write(text: str, results: list[Result]) -> None:
    start = "<!-- make bench writes from here -->"
    end = "<!-- to here -->"
    page = PAGE.read_text()
    PAGE.write_text(f"{page[: page.index(start)]}{start}\n{text}\n{page[page.index(end) :]}")
    PLOT.write_text(plot(results))
