import numpy as np
import pytest

from support.harness import parse, rand


def test_the_planted_operator_comes_first(command, save, folder, device):
    """The product is hundreds of times the work of the rest, so noise cannot change the order."""
    model = parse(
        """g (float[4, 8] x) => (float[] y) <int64[2] corner = {4, 8}, int64[2] origin = {0, 0}> {
            a = Tanh(x)  b = Sigmoid(a)  most = ReduceMax(b)
            wide = Mul(w, most)
            [planted] p = MatMul(wide, w)
            c = Slice(p, origin, corner)  d = Add(c, b)  y = Add(d, a) }""",
        w=rand(768, 768),
    )
    words = "--option", f"device={device}", "--runs", 2, "--plot", folder / "times.svg", "--json"
    report = command("profile", save(model), *words)
    first = report["operators"][0]
    assert (first["op_type"], first["nodes"]) == ("MatMul", 1) and first["kernels"] > 0
    assert first["cpu_seconds"] > 0 and report["nodes"][0]["name"] == "planted"
    assert {row["op_type"]: row["nodes"] for row in report["operators"]}["Add"] == 2
    assert "planted (MatMul)" in (folder / "times.svg").read_text()


@pytest.mark.parametrize(("condition", "taken"), [(True, "Sin"), (False, "Cos")])
def test_it_enters_the_branch_taken_and_leaves_out_shapes_and_weights(
    command, save, folder, condition, taken
):
    model = parse(
        """g (float[N, 8] x, bool c) => (float[] y) {
            turned = Transpose(w)
            p = MatMul(x, turned)
            q, r = If<
              then_branch = t () => (float[] u, float[] k) { u = Sin(p)  k = Constant<value_float = 2.0>() },
              else_branch = e () => (float[] v, float[] l) { v = Cos(p)  l = Constant<value_float = 3.0>() }
            >(c)
            dims = Shape(x)
            same = Abs(dims)
            s = Reshape(q, same)
            unused = Exp(s)
            y = Mul(s, r) }""",
        w=rand(8, 8),
    )
    np.savez(folder / "inputs.npz", c=np.array(condition))
    report = command("profile", save(model), "--inputs", folder / "inputs.npz", "--json")
    kernels = {row["op_type"]: row["kernels"] for row in report["nodes"]}
    assert (kernels, report["host_nodes"]) == ({"MatMul": 1, taken: 1, "Reshape": 0, "Mul": 1}, 2)


def test_refused_nodes_are_marked_and_names_stay_text(command, save, folder):
    model = parse("g (float[N] x) => (float[N] y) { a = Sin(x) y = Exp(a) }")
    model.graph.node[1].name = "$\\bad{$ <b>\x1b[2J\n"
    text = command("profile", save(model), "--option", "exclude=Sin", "--plot", folder / "times.svg")
    assert "1 refused" in text and "Nothing is fused" in text and "\x1b" not in text
    assert "$\\bad{$ &lt;b&gt;" in (folder / "times.svg").read_text()
