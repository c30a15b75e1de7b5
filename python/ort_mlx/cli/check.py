"""`ort-mlx check`: compares with the CPU provider, and finds the first node that diverges."""

import argparse
import math
import os
from pathlib import Path

import onnx

from . import compare, inputs, sessions
from .console import CommandError, Report, counted, input_lines, node_label, one_line, progress, table
from .model import attribute, clear_accuracy_levels, graphs, load, nodes
from .segments import Segments
from .sessions import Edited, Feed

RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
HALVES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
# After this many nodes that only magnify rounding, the search gives up.
MOST_SEARCHES = 8


def run(arguments: argparse.Namespace) -> Report:
    model = load(arguments.model)
    options = dict(arguments.option)
    feed, described = inputs.prepare(model, arguments)
    tolerance = _default_tolerance(model) if arguments.tolerance is None else arguments.tolerance
    notes = _make_comparable(model, options)
    folder = arguments.model.absolute().parent
    source = Edited(model.SerializeToString(), folder) if notes else arguments.model

    with progress("Running on the CPU provider"):
        want = sessions.run(sessions.open_reference(source), feed)
    with progress("Running on MLX"):
        session = sessions.open_mlx(source, options)
        (taken, left) = sessions.placement(session)
        got = sessions.run(session, feed)
        del session, source
    if taken == 0:
        raise CommandError(
            "MLX takes none of the model's nodes, so there is nothing to compare; try `explain`"
        )
    outputs = []
    for name, value in want.items():
        error = compare.error(got[name], value)
        outputs.append(
            {
                "name": name,
                "ok": error <= tolerance,
                "error": error if math.isfinite(error) else None,
                "difference": compare.describe(got[name], value),
            }
        )
    report: Report = {
        "ok": all(output["ok"] for output in outputs),
        "inputs": described,
        "nodes_on_mlx": taken,
        "nodes_elsewhere": len(left),
        "tolerance": tolerance,
        "outputs": outputs,
        "first_divergence": None,
        "sensitive_nodes": [],
        "notes": notes,
    }
    if not report["ok"]:
        try:
            _Search(model, folder, feed, options, tolerance).fill_in(report)
        except CommandError as error:
            notes.append(f"The search for the node failed: {error}")
    return report


def _default_tolerance(model: onnx.ModelProto) -> float:
    types = {tensor.data_type for graph in graphs(model.graph) for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {attribute(node, "to") for node in nodes(model) if node.op_type == "Cast"}
    return 3e-2 if types & HALVES else 1e-3


def _make_comparable(model: onnx.ModelProto, options: dict[str, str]) -> list[str]:
    """Removes what two correct providers may do differently, and says what that was."""
    notes = []
    if random := [node for node in nodes(model) if node.op_type in RANDOM]:
        for seed, node in enumerate(random):
            if attribute(node, "seed") is None:
                node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))
        excluded = options.get("exclude", os.environ.get("ONNXRUNTIME_EP_MLX_EXCLUDE", ""))
        options["exclude"] = ",".join([excluded, *sorted(RANDOM)])
        notes.append(f"{counted(len(random), 'random node')} ran seeded on the CPU provider, on both sides.")
    if cleared := clear_accuracy_levels(model):
        notes.append(f"{counted(cleared, 'MatMulNBits node')} ran at full accuracy, on both sides.")
    return notes


class _Search:
    """Bisects over cuts of the graph.

    Returning every value at once would switch the rewrites off, and hide a fault in one. A cut
    returns only what crosses it, so everything before it runs as it does in the whole model.
    """

    def __init__(
        self, model: onnx.ModelProto, folder: Path, feed: Feed, options: dict[str, str], tolerance: float
    ) -> None:
        self.segments = Segments(model, folder, feed, RANDOM)
        self.options = options
        self.tolerance = tolerance
        # The search begins at this node, from the CPU provider's values.
        self.start = 0
        self.given = feed

    def _results(self, stop: int) -> tuple[Feed, Feed]:
        """What crosses the cut before node `stop`, on MLX and on the CPU provider."""
        if stop == self.start:
            return {}, {}
        with progress(f"Comparing up to node {stop} of {len(self.segments.nodes)}"):
            part, feed = self.segments.cut(self.start, stop, self.given)
            got = sessions.run(sessions.open_mlx(part, self.options), feed)
            return got, sessions.run(sessions.open_reference(part), feed)

    def _differs(self, results: tuple[Feed, Feed]) -> bool:
        return compare.worst_error(*results) > self.tolerance

    def fill_in(self, report: Report) -> None:
        for _ in range(MOST_SEARCHES):
            good = self.start
            bad = len(self.segments.nodes)
            before = self._results(good)
            after = self._results(bad)
            if not self._differs(after):
                return
            while bad - good > 1:
                middle = (good + bad) // 2
                if self._differs(results := self._results(middle)):
                    bad = middle
                    after = results
                else:
                    good = middle
                    before = results
            node = self.segments.nodes[good]
            suspect = {"name": node.name or node.output[0], "op_type": node.op_type}

            # If the CPU provider does the same with MLX's operands, the node only magnifies their rounding.
            part, feed = self.segments.cut(good, bad, self.given | before[0])
            want = sessions.run(sessions.open_reference(part), feed)
            output = max(want, key=lambda name: compare.error(after[0][name], want[name]))
            if compare.error(after[0][output], want[output]) > self.tolerance:
                difference = compare.describe(after[0][output], want[output])
                report["first_divergence"] = suspect | {"output": output, "difference": difference}
                return
            report["sensitive_nodes"].append(suspect)
            self.start = bad
            self.given = self.given | after[1]
        report["notes"].append(
            f"The search stopped after {MOST_SEARCHES} such nodes; later ones were not examined."
        )


def render(report: Report) -> str:
    outputs = report["outputs"]
    taken = report["nodes_on_mlx"]
    ranked = sorted(outputs, key=lambda one: -math.inf if one["error"] is None else -one["error"])
    lines = input_lines(report["inputs"])
    lines.append(f"Outputs, with {taken} of {taken + report['nodes_elsewhere']} nodes on MLX")
    lines += table([(one["name"], "ok" if one["ok"] else "DIFFERS", one["difference"]) for one in ranked[:5]])
    lines += [f"  and {len(ranked) - 5} more, no worse", ""] if ranked[5:] else [""]
    verdict = "MLX matches" if report["ok"] else "MLX differs from"
    lines.append(f"{verdict} the CPU provider, at a tolerance of {report['tolerance']:g}.")
    if node := report["first_divergence"]:
        lines.append(f"The first node that diverges is {node_label(node)}: {one_line(node['difference'])}.")
        lines.append(
            "If it ends a pattern that `explain` lists as a rewrite, the fault may be anywhere in that."
        )
    elif not report["ok"]:
        lines.append("No node was found to give a wrong result for its own operands.")
    if report["sensitive_nodes"]:
        lines.append("These nodes are right, but magnify differences that were within the tolerance:")
        lines += [f"  {node_label(node)}" for node in report["sensitive_nodes"]]
    return "\n".join([*lines, *map(one_line, report["notes"])])
