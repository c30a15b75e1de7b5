"""`claim=worthwhile` goes by the work that the graph's sizes suggest."""

import numpy as np
import pytest
from onnx import helper

from support.harness import assert_close, cpu_session, open_session, parse, placement, rand


def zeros(*shape):
    return np.zeros(shape, np.float32)


def classifier(rows, width):
    graph = f"g (float[{rows}, {width}] x) => (float[] y) {{ p = MatMul(x, w) r = Relu(p) y = Softmax(r) }}"
    return parse(graph, w=zeros(width, 256))


def detector(width):
    """Frames of audio, a convolution and a recurrent state, with no size known."""
    return parse(
        f"""g (float[B, 1, T] x, float[1, B, {width}] state) => (float[] y, float[] next) {{
            frames = Conv<strides = [128]>(x, basis)
            mixed = Conv<pads = [1, 1]>(frames, mix)
            steps = Transpose<perm = [2, 0, 1]>(mixed)
            all, next = GRU<hidden_size = {width}>(steps, w, r, "", "", state)
            y = Sigmoid(all) }}""",
        basis=zeros(width, 1, 256),
        mix=zeros(width, width, 3),
        w=zeros(1, 3 * width, width),
        r=zeros(1, 3 * width, width),
    )


def convolution(dims):
    return parse(f"g (float[{dims}] x) => (float[] y) {{ y = Conv(x, w) }}", w=zeros(16, 3, 3, 3))


def branching(rows):
    branch = "() => (float[] u) { u = MatMul(x, w) }"
    choice = f"If<then_branch = t {branch}, else_branch = e () => (float[] v) {{ v = Neg(x) }}>(c)"
    return parse(f"g (float[{rows}, 256] x, bool c) => (float[] y) {{ y = {choice} }}", w=zeros(256, 256))


def forest(rows, trees=2000):
    """Each tree is one test and two leaves."""
    ids = np.repeat(np.arange(trees), 3).tolist()
    attributes = {
        "nodes_treeids": ids,
        "nodes_nodeids": [0, 1, 2] * trees,
        "nodes_featureids": [0, 0, 0] * trees,
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * trees,
        "nodes_values": [0.0, 0.0, 0.0] * trees,
        "nodes_truenodeids": [1, 0, 0] * trees,
        "nodes_falsenodeids": [2, 0, 0] * trees,
        "target_treeids": np.repeat(np.arange(trees), 2).tolist(),
        "target_nodeids": [1, 2] * trees,
        "target_ids": [0, 0] * trees,
        "target_weights": [1.0, 2.0] * trees,
    }
    model = parse(f"g (float[{rows}, 4] x) => (float[] y) {{ y = Identity(x) }}")
    node = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **attributes
    )
    model.graph.node[0].CopyFrom(node)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


CASES = {
    "a forest on one row": (lambda: forest(1), False),
    "a forest on many rows": (lambda: forest(1000), True),
    "one row": (lambda: classifier(1, 784), False),
    "many rows": (lambda: classifier(512, 784), True),
    "unknown rows": (lambda: classifier("N", 784), True),
    "unknown rows of four features": (lambda: classifier("N", 4), False),
    "a streaming detector": (lambda: detector(64), False),
    "a wide sequence model": (lambda: detector(256), True),
    "a thumbnail": (lambda: convolution("1, 3, 16, 16"), False),
    "an image of unknown size": (lambda: convolution("N, 3, H, W"), True),
    "a small branch": (lambda: branching(1), False),
    "a large branch": (lambda: branching(1024), True),
    "unknown ranks": (lambda: parse("g (float[] a, float[] b) => (float[] y) { y = MatMul(a, b) }"), True),
    "bfloat16": (lambda: parse("g (bfloat16[2, 2] a) => (bfloat16[] y) { y = MatMul(a, a) }"), True),
    "sizes past any integer": (lambda: classifier(2**62, 784), True),
}


@pytest.mark.parametrize("name", CASES)
def test_only_work_that_repays_the_hand_over_is_taken(name):
    make, is_worthwhile = CASES[name]
    assert placement(open_session(make())) == (1, [])
    assert placement(open_session(make(), claim="worthwhile"))[0] == is_worthwhile


@pytest.mark.parametrize("rows", ["N", 4096])
def test_an_island_stays_on_the_cpu_provider_with_that_reason(device, capfd, rows):
    model = parse(
        f"""g (float[{rows}, 256] x) => (float[] y) {{
            a = MatMul(x, w)  b = Sin(a)  island = Abs(b)  c = Sin(island)  y = MatMul(c, w) }}""",
        w=rand(256, 256) / 16,
    )
    session = open_session(model, device=device, claim="worthwhile", exclude="Sin", claim_debug=1)
    assert placement(session) == (2, ["Abs", "Sin", "Sin"])
    assert '"island" (Abs): too little work' in capfd.readouterr().err
    if rows == "N":
        feed = {"x": rand(3, 256)}
        assert_close(session.run(None, feed), cpu_session(model).run(None, feed))
