import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from ort_mlx.cli import selftest, sessions
from ort_mlx.cli.console import CommandError
from support.harness import BACKEND, MLX, counting, mlx_session, parse, rand

MIXED = """g (float[N, 64] x) => (float[] y) {
    p = MatMul(x, w)
    q = Add(p, b)
    s = Sin(q)
    c = Cos(s)
    top = ArgMax<keepdims = 0, axis = 1>(c)
    y = ConstantOfShape(top)
}"""


@pytest.fixture
def mixed(save):
    return save(parse(MIXED, w=rand(64, 64), b=rand(64)))


def test_explain_reports_partitions_refusals_and_read_backs(command, mixed, device):
    words = "explain", mixed, "--option", "exclude=Sin", "--option", f"device={device}"
    report = command(*words, "--json")
    assert (len(report["partitions"]), report["nodes_elsewhere"]) == (2, 1)
    ((reason, nodes),) = (group.values() for group in report["refusals"])
    assert "exclude" in reason and nodes == [{"name": "s", "op_type": "Sin"}]
    assert report["read_backs"] == [{"name": "top", "op_type": "ArgMax"}]
    assert report["memory"]["depends_on_data"]
    text = command(*words)
    assert all(part in text for part in ("in 2 partitions", reason, 'Sin x1; first "s"', '"top" (ArgMax)'))


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("is_small", [False, True])
def test_explain_reports_the_runs_own_read_backs(command, save, folder, device, is_declared, is_small):
    """The host computes a shape from a small input itself, and leaves a large input to the device."""
    size = 4 if is_small else 1000
    model = parse(f"""g (float[{size if is_declared else "N"}] x) => (float[] y) {{
        most = ReduceMax(x)  count = Cast<to = 7>(most)  y = ConstantOfShape(count) }}""")
    np.savez(folder / "inputs.npz", x=np.abs(rand(size)))
    words = "--inputs", folder / "inputs.npz", "--option", f"device={device}", "--json"
    report = command("explain", save(model), *words)
    session = mlx_session(model, device)
    with counting() as work:
        session.run(None, {"x": np.abs(rand(size))})
    assert len(report["read_backs"]) == work["read_backs"] == (0 if is_small else 1)
    assert (report["partitions"][0]["host_steps"] >= 2) == is_small


def test_explain_reports_a_refusal_inside_a_branch(command, save):
    branch = "() => (float[] u) { u = Sin(x) }"
    choice = f"If<then_branch = t {branch}, else_branch = e {branch}>(c)"
    model = parse(f"g (float[N] x, bool c) => (float[] y) {{ y = {choice} }}")
    report = command("explain", save(model), "--option", "exclude=Sin", "--json")
    assert {node["op_type"] for group in report["refusals"] for node in group["nodes"]} == {"If", "Sin"}


def test_explain_on_minilm(command, folder):
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    report = command("explain", model, "--dim", "batch=2", "--plot", folder / "plan é.png", "--json")
    assert (len(report["partitions"]), report["refusals"], report["read_backs"]) == (1, [], [])
    assert (report["rewrites"]["attention"], report["rewrites"]["layer norm"]) == (6, 13)
    memory = report["memory"]
    assert 2 * 32 * 1536 * 4 <= memory["peak_bytes"] < memory["unreused_bytes"] / 10
    assert (
        0 <= memory["suggested_limit_bytes"] - memory["weight_bytes"] - 1.5 * memory["peak_bytes"] < 1 << 20
    )
    assert (folder / "plan é.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text_in_the_terminal_and_the_plot(command, save, folder):
    model = parse("g (float[N] x) => (float[N] y) { y = Exp(x) }")
    model.graph.node[0].name = "$\\bad{$ <b>\x1b[2J\n"
    assert "\x1b" not in command("explain", save(model), "--plot", folder / "plan.svg")
    assert "$\\bad{$ &lt;b&gt;" in (folder / "plan.svg").read_text()


def test_bench_measures_each_provider(command, mixed):
    rows = command("bench", mixed, "--runs", 2, "--option", "exclude=Sin", "--json")["providers"]
    assert (rows[0]["provider"], rows[-1]["provider"]) == (MLX, sessions.CPU)
    assert (rows[0]["nodes_elsewhere"], rows[-1]["nodes_elsewhere"]) == (1, 0)
    assert rows[0]["mlx_peak_bytes"] >= 64 * 64 * 4
    for row in (rows[0], rows[-1]):
        assert row["runs"] == 2 and min(row["load_seconds"], row["first_seconds"], row["warm_seconds"]) > 0


def test_doctor_passes(command):
    report = command("doctor", "--json", "--option", "cache_limit_bytes=1000000")
    assert (report["device"]["backend"], report["budgets"]["cache_limit_bytes"]) == (BACKEND, 1000000)
    results = {test["name"]: test["result"] for test in report["tests"]}
    assert results.pop("wired limit") == "skipped" or BACKEND == "metal"
    assert list(results.values()) == ["passed"] * 4


def test_doctor_still_reports_when_mlx_cannot_start(command):
    text = command("doctor", "--option", "device=abacus", status=1)
    assert "onnxruntime" in text and "abacus" in text and "FAILED" in text


@pytest.mark.parametrize("name", ["borrowed inputs", "cache updates", "threads", "operators"])
def test_a_self_test_passes_and_sees_a_wrong_result(name, monkeypatch):
    test = selftest.TESTS[name]
    real = sessions.run
    test({"device": "cpu_as_gpu"})
    shifted = lambda session, feed: {  # noqa: E731
        key: value + (MLX not in session.get_providers()) for key, value in real(session, feed).items()
    }
    monkeypatch.setattr(sessions, "run", shifted)
    with pytest.raises(CommandError, match="relative error"):
        test({"device": "cpu_as_gpu"})


@pytest.mark.parametrize("name", ["explain", "check", "bench"])
def test_a_missing_or_broken_model_is_one_line(command, folder, mixed, name):
    assert "No such file" in command(name, folder / "absent.onnx", status=2)
    assert "Is a directory" in command(name, folder, status=2)
    for content in (b"", b"not a model", mixed.read_bytes()[:999]):
        mixed.write_bytes(content)
        assert f"cannot read {mixed} as an ONNX model" in command(name, mixed, status=2)


def test_bad_inputs_options_and_plots_are_one_line(command, folder, mixed):
    file = folder / "inputs.npz"
    assert "No such file" in command("check", mixed, "--inputs", file, status=2)
    file.write_text("junk")
    assert "as an .npz file" in command("check", mixed, "--inputs", file, status=2)
    np.savez(file, z=rand(1))
    assert "the model's inputs are x" in command("check", mixed, "--inputs", file, status=2)
    np.savez(file, x=rand(1, 64, dtype=np.float64))
    assert "double" in command("explain", mixed, "--inputs", file, status=2)
    assert "cannot generate" in command("explain", mixed, "--dim", f"N={2**60}", status=2)
    assert "unknown option" in command("explain", mixed, "--option", "colour=red", status=2)
    for plot in ("absent/plan.png", "plan.doc"):
        assert "cannot write" in command("explain", mixed, "--plot", folder / plot, status=2)


@pytest.mark.parametrize("missing", ["onnx", "matplotlib"])
def test_a_missing_extra_is_one_line(mixed, missing):
    code = f"import sys; sys.modules[{missing!r}] = None; from ort_mlx.cli import main; sys.exit(main())"
    words = [sys.executable, "-c", code, "explain", mixed, "--plot", "plan.png"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        2,
        f"ort-mlx: {missing} is not installed; run: pip install 'ort-mlx[tools]'\n",
    )
