"""`ort-mlx check`: compares with the CPU provider, and finds the first node that diverges."""

import argparse
import itertools
import math
from typing import Any

import onnx

from . import compare, inputs, sessions
from .console import CommandError, Report, counted, input_lines, node_label, one_line, progress, table
from .model import (
    RANDOM,
    attribute,
    clear_accuracy_levels,
    excluded,
    graphs,
    load,
    nodes,
    option,
    relocate_external_data,
    warn_of_unmatched_exclusions,
)
from .segments import Segments
from .sessions import CPU, Edited, Feed

HALVES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
# After this many nodes that only magnify rounding, the search gives up, unless it is to accept them.
MOST_SEARCHES = 8


def run(arguments: argparse.Namespace) -> Report:
    model = load(arguments.model)
    options = dict(arguments.option)
    feed, described = inputs.prepare(model, arguments)
    tolerance = _default_tolerance(model, options) if arguments.tolerance is None else arguments.tolerance
    folder = relocate_external_data(model, arguments.model)
    notes = []

    # Two correct providers may draw other numbers, and round other activations.
    random = _seed_random_nodes(model)
    source = Edited(model.SerializeToString(), folder) if random else arguments.model
    if random:
        notes.append(f"{counted(len(random), 'random node')} ran seeded on the CPU provider, on both sides.")
    random_types = {node.op_type for node in random}
    fair_options = options | {"exclude": ",".join([*excluded(options), *sorted(random_types)])}
    as_exported = source
    if cleared := clear_accuracy_levels(model):
        notes.append(f"{counted(cleared, 'MatMulNBits node')} ran at full accuracy for the first table.")
        source = Edited(model.SerializeToString(), folder)

    usual = None
    with inputs.running("Running on the CPU provider", described):
        want = sessions.run(sessions.open_reference(source), feed)
        try:
            usual = sessions.run(sessions.open_other(as_exported, CPU, {}), feed)
        except CommandError as error:
            notes.append(f"At its default level: {error}")
    # The inputs suit the model, so a failure here is no reason to suggest others.
    with progress("Running on MLX"):
        session = sessions.open_mlx(source, fair_options)
        warn_of_unmatched_exclusions(model, session, options)
        (taken, left) = sessions.placement(session)
        got = sessions.run(session, feed)
        del session, source
        # The CPU's kernels round activations too, where the model lets them.
        switched = sessions.run(sessions.open_mlx(as_exported, fair_options), feed) if cleared else got
        del as_exported
    if taken == 0:
        raise CommandError(
            "MLX takes none of the model's nodes, so there is nothing to compare; try `explain`"
        )
    outputs = [
        {
            "name": name,
            "ok": compare.error(got[name], want[name]) <= tolerance,
            **_difference(got[name], want[name]),
            "default_level": _difference(switched[name], usual[name]) if usual else None,
        }
        for name in want
    ]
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
        most = None if arguments.allow_sensitive else MOST_SEARCHES
        try:
            search = _Search(Segments(model, folder, feed, random_types), feed, fair_options, tolerance)
            is_explained = search.fill_in(report, most)
            report["ok"] = is_explained and arguments.allow_sensitive
        except CommandError as error:
            notes.append(f"The search for the node failed: {error}")
    return report


def _difference(got: Any, want: Any) -> Report:
    return compare.measures(got, want) | {"difference": compare.describe(got, want)}


def _default_tolerance(model: onnx.ModelProto, options: dict[str, str]) -> float:
    types = {tensor.data_type for graph in graphs(model.graph) for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {attribute(node, "to") for node in nodes(model) if node.op_type == "Cast"}
    return 3e-2 if types & HALVES or option(options, "precision") == "float16" else 1e-3


def _seed_random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Returns the nodes."""
    constants = {tensor.name: tensor for graph in graphs(model.graph) for tensor in graph.initializer}
    constants |= {
        node.output[0]: attribute(node, "value") for node in nodes(model) if node.op_type == "Constant"
    }
    for value in model.graph.input:
        constants.pop(value.name, None)

    def may_train(dropout: onnx.NodeProto) -> bool:
        if not (mode := "".join(dropout.input[2:3])):
            return False
        flag = constants.get(mode)
        return flag is None or bool(flag.external_data) or bool(onnx.numpy_helper.to_array(flag).any())

    random = [
        node
        for node in nodes(model)
        if node.op_type in RANDOM or (node.op_type == "Dropout" and may_train(node))
    ]
    for seed, node in enumerate(random):
        if attribute(node, "seed") is None:
            node.attribute.append(
                onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )
    return random


class _Search:
    """Bisects over cuts of the graph.

    Returning every value at once would switch the rewrites off, and hide a fault in one. A cut
    returns only what crosses it, so everything before it runs as it does in the whole model.
    """

    def __init__(self, segments: Segments, feed: Feed, options: dict[str, str], tolerance: float) -> None:
        self.segments = segments
        # A part may be too small to be worthwhile where the whole is not.
        self.options = options | {"claim": "all"}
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

    def fill_in(self, report: Report, most_searches: int | None) -> bool:
        """Returns whether sensitive nodes account for the whole difference."""
        for _ in itertools.islice(itertools.count(), most_searches):
            good = self.start
            bad = len(self.segments.nodes)
            before = self._results(good)
            after = self._results(bad)
            if not self._differs(after):
                return bool(report["sensitive_nodes"])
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
                return False
            report["sensitive_nodes"].append(suspect)
            self.start = bad
            self.given = self.given | after[1]
        report["notes"].append(
            f"The search stopped after {most_searches} such nodes; --allow-sensitive examines all."
        )
        return False


def _output_table(outputs: list[Report]) -> list[str]:
    """The worst five."""
    ranked = sorted(outputs, key=lambda one: -math.inf if one["error"] is None else -one["error"])
    rows = [
        (
            one["name"],
            {True: "ok", False: "DIFFERS", None: ""}[one.get("ok")],
            one["difference"],
            "" if one["max_abs_error"] is None else f"largest absolute error {one['max_abs_error']:.2g}",
            "" if one["cosine"] is None else f"cosine {one['cosine']:.6f}",
        )
        for one in ranked[:5]
    ]
    return [*table(rows), *([f"  and {len(ranked) - 5} more, no worse"] if ranked[5:] else []), ""]


def render(report: Report) -> str:
    outputs = report["outputs"]
    taken = report["nodes_on_mlx"]
    matches = all(one["ok"] for one in outputs)
    lines = input_lines(report["inputs"])
    lines.append(f"Outputs, with {taken} of {taken + report['nodes_elsewhere']} nodes on MLX")
    lines += _output_table(outputs)
    if usual := [{"name": one["name"], **one["default_level"]} for one in outputs if one["default_level"]]:
        lines.append("Against the CPU provider at its default level, which is what changes when you switch")
        lines += _output_table(usual)
    verdict = "MLX matches" if matches else "MLX differs from"
    lines.append(f"{verdict} the CPU provider, at a tolerance of {report['tolerance']:g}.")
    if node := report["first_divergence"]:
        lines.append(f"The first node that diverges is {node_label(node)}: {one_line(node['difference'])}.")
        lines.append(
            "If it ends a pattern that `explain` lists as a rewrite, the fault may be anywhere in that."
        )
    elif not matches:
        lines.append("No node was found to give a wrong result for its own operands.")
    if report["sensitive_nodes"]:
        lines.append("These nodes are right, but magnify differences that were within the tolerance:")
        lines += [f"  {node_label(node)}" for node in report["sensitive_nodes"]]
    if report["ok"] and not matches:
        lines.append("They account for the whole difference, so --allow-sensitive accepts the model.")
    return "\n".join([*lines, *map(one_line, report["notes"])])
