"""A graph and its feeds: comparing the providers on it, and shrinking it while it still fails."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import onnx

from differential.graph import graph_proto, live, model_proto
from differential.isolation import NO_REFERENCE, our_turn
from support.harness import DEVICES, UNOPTIMIZED, assert_close, cpu_session, mlx_session


@dataclass
class Case:
    nodes: list
    outputs: list
    opset: int
    # Shapes repeat with new values until the graph is compiled and replayed, and then change.
    runs: tuple = (0, 1, 0, 2)

    @cached_property
    def given(self):
        return live(self.nodes, self.outputs)[1]

    def model(self):
        inputs = [value.info(value.declared) for value in self.given if not value.constant]
        outputs = [value.info() for value in self.outputs]
        constants = [v for v in self.given if v.constant]
        return model_proto(graph_proto("random", self.nodes, inputs, outputs, constants), self.opset)

    def feed(self, at):
        return {value.name: value.arrays[at] for value in self.given if not value.constant}

    def __str__(self):
        return "\n".join(
            [onnx.printer.to_text(self.model()), *(f"{at}: {self.feed(at)}" for at in self.runs)]
        )

    def has_float64(self):
        return any(node.has_float64() for node in self.nodes)

    def smaller(self):
        """Cases with one output, one node fewer (its results become inputs), or one run fewer."""
        for node in self.nodes:
            yield from (replace(self, outputs=[v]) for v in node.outputs if [v] != self.outputs)
        for node in self.nodes:
            if not set(node.outputs) & set(self.outputs):
                yield replace(self, nodes=[other for other in self.nodes if other is not node])
        for at in range(len(self.runs) if len(self.runs) > 1 else 0):
            yield replace(self, runs=self.runs[:at] + self.runs[at + 1 :])


def mismatch(case, open_session):
    """What goes wrong in the session, if anything. Exact values must be equal."""
    where = "load"
    try:
        session = open_session()
        for at in case.runs:
            where = f"feed {at}"
            for value, got in zip(case.outputs, session.run(None, case.feed(at)), strict=True):
                want = value.arrays[at]
                if (got.dtype, got.shape, got.tobytes()) != (want.dtype, want.shape, want.tobytes()):
                    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got!r} is not {want!r}"
                    assert_close([got], [want], 0 if value.exact else None)
    except Exception as error:
        return f"{where}: {str(error) or 'not all of the graph is on MLX'}"
    return None


def compare(case):
    """In the child: a fault on any device."""
    model = case.model()
    our_turn()
    for device in ["cpu"] if case.has_float64() else DEVICES:
        if fault := mismatch(case, partial(mlx_session, model, device, UNOPTIMIZED)):
            # ONNX Runtime refuses a few graphs as a whole whose nodes it runs one by one.
            is_ours = not mismatch(case, partial(cpu_session, model, UNOPTIMIZED))
            return f"{device}, {fault}" if is_ours else NO_REFERENCE
    return None


def shrink(case, fault, verdict):
    """The smallest case found that `verdict` still finds a fault in, and that fault."""
    for smaller in case.smaller():
        smaller.nodes = live(smaller.nodes, smaller.outputs)[0]
        size = [(len(one.nodes), len(one.outputs), len(one.runs)) for one in (smaller, case)]
        if size[0] < size[1] and (found := verdict(smaller)) not in (None, NO_REFERENCE):
            return shrink(smaller, found, verdict)
    return case, fault
