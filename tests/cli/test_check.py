"""Faults are planted by editing the models that the command opens on MLX."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ort_mlx.cli import check, compare, sessions
from support.harness import f32, parse, rand

LAYER = """g (float[N, 16] x) => (float[N, 16] y) <float two = {2}, float tiny = {1e-5}> {
    p = MatMul(x, w)
    mean = ReduceMean<axes = [-1]>(p)
    centred = Sub(p, mean)
    square = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(square)
    padded = Add(variance, tiny)
    deviation = Sqrt(padded)
    normal = Div(centred, deviation)
    t = Tanh(normal)
    y = Add(t, x)
}"""


def layer():
    return parse(LAYER, 17, w=rand(16, 16))


@pytest.fixture
def plant(monkeypatch):
    def plant(factors, unless_returned=None):
        """Scales values on MLX. A rewrite's fault goes away when a value inside its pattern is returned."""
        real = sessions.open_mlx

        def faulty(source, options):
            is_edited = isinstance(source, sessions.Edited)
            model = onnx.load_from_string(source.content if is_edited else source.read_bytes())
            is_off = unless_returned in [output.name for output in model.graph.output]
            for node in list(model.graph.node):
                if (name := node.output[0]) in factors and not is_off:
                    node.output[0] = f"{name} right"
                    model.graph.initializer.append(numpy_helper.from_array(f32(factors[name]), f"{name} by"))
                    model.graph.node.append(helper.make_node("Mul", [f"{name} right", f"{name} by"], [name]))
            return real(
                sessions.Edited(model.SerializeToString(), source.folder if is_edited else source.parent),
                options,
            )

        monkeypatch.setattr(sessions, "open_mlx", faulty)

    return plant


def test_a_right_model_passes(command, save, device):
    report = command("check", save(layer()), "--json", "--option", f"device={device}")
    assert report["ok"] and report["outputs"][0]["error"] < 1e-5
    assert (report["nodes_on_mlx"], report["nodes_elsewhere"], report["first_divergence"]) == (10, 0, None)


@pytest.mark.parametrize(
    ("value", "op_type"), [("centred", "Sub"), ("variance", "ReduceMean"), ("t", "Tanh"), ("y", "Add")]
)
def test_the_first_wrong_node_is_named(command, save, plant, device, value, op_type):
    plant({"y": 1.5, value: np.linspace(1.05, 1.1, 1 if value == "variance" else 16)})
    node = command("check", save(layer()), "--json", "--option", f"device={device}", status=1)[
        "first_divergence"
    ]
    assert (node["name"], node["op_type"]) == (value, op_type)


def test_a_fault_that_only_the_rewritten_pattern_has_is_found(command, save, plant):
    plant({"normal": 1.1}, unless_returned="deviation")
    assert 'diverges is "normal" (Div)' in command("check", save(layer()), status=1)


def test_unsorted_nodes_external_weights_and_captures_are_followed(command, save, plant):
    model = parse(
        """g (float[2, 16] x, bool c) => (float[2, 16] y) {
            y = Exp(b)
            b = If<then_branch = t () => (float[] u) { u = Neg(a) },
                   else_branch = e () => (float[] v) { v = Sin(a) }>(c)
            a = MatMul(x, turned)
            turned = Transpose(w)
        }""",
        w=rand(16, 16),
    )
    plant({"b": np.nan})
    path = save(model, save_as_external_data=True, size_threshold=0)
    assert command("check", path, "--json", status=1)["first_divergence"]["op_type"] == "If"


STEP = """g (float[N] x) => (float[N] y) { a = Abs(x) step = Floor(a) b = Sqrt(step) y = Neg(b) }"""


def test_a_node_that_magnifies_noise_is_not_blamed(command, save, plant):
    plant({"a": 1 - 1e-6})
    report = command("check", save(parse(STEP)), "--dim", "N=4", "--json", status=1)
    assert (report["first_divergence"], report["sensitive_nodes"]) == (
        None,
        [{"name": "step", "op_type": "Floor"}],
    )


def test_noise_does_not_hide_a_later_fault(command, save, plant):
    plant({"a": 1 - 1e-6, "b": 1.1})
    assert (
        command("check", save(parse(STEP)), "--dim", "N=4", "--json", status=1)["first_divergence"]["name"]
        == "b"
    )


def test_a_flag_accepts_sensitive_nodes_and_no_fault(command, save, plant):
    path = save(parse(STEP))
    plant({"a": 1 - 1e-6})
    assert "--allow-sensitive accepts" in command("check", path, "--dim", "N=4", "--allow-sensitive")
    plant({"b": 1.1})
    command("check", path, "--dim", "N=4", "--allow-sensitive", status=1)


def test_the_flag_examines_any_number_of_sensitive_nodes(command, save, plant, monkeypatch):
    monkeypatch.setattr(check, "MOST_SEARCHES", 1)
    path = save(parse("g (float[4] x) => (float[4] y) { a = Abs(x) f = Floor(a) b = Abs(f) y = Floor(b) }"))
    plant({"a": 1 - 1e-6, "b": 1 - 1e-6})
    assert "search stopped" in command("check", path, status=1)
    report = command("check", path, "--allow-sensitive", "--json")
    assert [node["name"] for node in report["sensitive_nodes"]] == ["f", "y"]


def test_cosine_and_the_largest_absolute_error_are_reported(command, save, plant):
    plant({"y": [1, -1]})
    path = save(parse("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=f32([4, 3])))
    (output,) = command("check", path, "--json", status=1)["outputs"]
    for measures in (output, output["default_level"]):
        assert (measures["cosine"], measures["max_abs_error"]) == (pytest.approx(7 / 25), 6)


def test_a_training_dropout_is_random_and_an_idle_one_is_not(command, save):
    graph = (
        "g (float[N] x) => (float[N] y) <float r = {0.5}, bool t = {%d}> { a = Exp(x) y = Dropout(a, r, t) }"
    )
    assert "1 random node ran seeded" in command("check", save(parse(graph % 1)))
    assert "seeded" not in command("check", save(parse(graph % 0)))


def test_computing_in_float16_gets_that_types_tolerance(command, save):
    assert command("check", save(layer()), "--option", "precision=float16", "--json")["tolerance"] == 3e-2


def test_the_tolerance_decides(command, save, plant):
    plant({"y": 1.01})
    command("check", save(layer()), status=1)
    assert "MLX matches" in command("check", save(layer()), "--tolerance", "0.02")


def test_random_nodes_draw_the_same_on_both_sides(command, save, plant):
    path = save(parse("g (float[N] x) => (float[N] y) { r = RandomNormalLike(x) a = Mul(r, x) y = Exp(a) }"))
    assert "1 random node ran seeded" in command("check", path)
    plant({"a": 2})
    assert command("check", path, "--json", status=1)["first_divergence"]["name"] == "a"


def test_a_model_with_nothing_on_mlx_does_not_pass(command, save):
    path = save(parse("g (float[N] x) => (float[N] y) { y = Exp(x) }"))
    assert "nothing to compare" in command("check", path, "--option", "exclude=Exp", status=2)


@pytest.mark.parametrize(
    ("got", "want", "is_close"),
    [
        (f32([np.nan, np.inf, 1]), f32([np.nan, np.inf, 1]), True),
        (f32([]), f32([]), True),
        (f32([1e-7, 5]), f32([0, 5]), True),
        (f32([-3e38, 1.1]), f32([-3e38, 1]), False),
        (f32([np.nan]), f32([1]), False),
        (f32([np.inf]), f32([-np.inf]), False),
        (f32([1]), f32([0]), False),
        (f32([1]), f32([[1]]), False),
        (np.array([2**60]), np.array([2**60 + 1]), False),
        ([{1: 0.5}], [{1: 0.6}], False),
    ],
)
def test_what_counts_as_close(got, want, is_close):
    assert (compare.error(got, want) <= 1e-3) == is_close
    assert compare.describe(got, want)
