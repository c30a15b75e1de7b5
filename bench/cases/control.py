"""Control flow, sequences and optionals."""

import numpy as np

from .case import Operand, graph, normal, scalar, tokens, weights

BRANCH = """y = If(c) <
    then_branch = a () => (float[?, ?, ?] r) { r = Relu(x) },
    else_branch = b () => (float[?, ?, ?] r) { r = Neg(x) }>"""
LOOP = """y = Loop(trips, , x) <body = b (int64 i, bool go, float[?, ?] h) => (bool on, float[?, ?] next) {
    on = Identity(go)
    p = MatMul(h, w)
    s = Add(p, x)
    next = Tanh(s) }>"""
SCAN = """last, y = Scan(first, x) <num_scan_inputs = 1,
    body = b (float[?] sum, float[?] row) => (float[?] next, float[?] out) {
        next = Add(sum, row)
        out = Identity(next) }>"""
SPLIT = "s = SplitToSequence<axis = 1>(x, part)"
JOIN = "y = ConcatFromSequence<axis = 1>(t)"
MAP = "t = SequenceMap(s) <body = b (float[?, ?, ?] a) => (float[?, ?, ?] r) { r = Relu(a) }>"

SEQUENCES = {
    "SequenceEmpty": f"s = SequenceEmpty() u = SequenceInsert(s, x) t = SequenceInsert(u, x) {JOIN}",
    "SequenceConstruct": f"t = SequenceConstruct(x, x) {JOIN}",
    "SequenceInsert": f"{SPLIT} t = SequenceInsert(s, x) {JOIN}",
    "SequenceErase": f"{SPLIT} t = SequenceErase(s) {JOIN}",
    "SequenceAt": f"{SPLIT} y = SequenceAt(s, one)",
    "SequenceLength": f"{SPLIT} y = SequenceLength(s)",
    "SplitToSequence": f"{SPLIT} y = ConcatFromSequence<axis = 0>(s)",
    "ConcatFromSequence": f"{SPLIT} y = ConcatFromSequence<axis = 2, new_axis = 1>(s)",
    "SequenceMap": f"{SPLIT} {MAP} {JOIN}",
    "Optional": "o = Optional(x) e = OptionalGetElement(o) y = Relu(e)",
    "OptionalGetElement": "o = Optional(x) y = OptionalGetElement(o)",
    "OptionalHasElement": "o = Optional(x) y = OptionalHasElement(o)",
}


def parts(scale: int) -> dict[str, Operand]:
    return {"x": tokens(scale), "part": scalar(32, np.int64), "one": scalar(1, np.int64)}


CASES = [
    graph("If", BRANCH, lambda n: {"c": np.array(True), "x": tokens(n)}),
    graph("Loop", LOOP, lambda n: {"trips": np.array(10 * n), "x": normal(64, 256), "w": weights(256, 256)}),
    graph(
        "Loop",
        LOOP,
        lambda n: {"trips": np.array(1000 * n), "x": normal(1, 8), "w": weights(8, 8)},
        "small iterations",
    ),
    graph("Scan", SCAN, lambda n: {"first": normal(32_768), "x": normal(16 * n, 32_768)}),
    graph("Scan", SCAN, lambda n: {"first": normal(8), "x": normal(1000 * n, 8)}, "small iterations"),
    *(graph(op, body, parts) for op, body in SEQUENCES.items()),
]
