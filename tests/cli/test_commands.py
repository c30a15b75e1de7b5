import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from ort_mlx.cli import cache_timing, main, selftest, sessions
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
    assert "exclude" in reason and nodes == [{"name": "s", "op_type": "Sin", "domain": "ai.onnx"}]
    reader = {"name": "y", "op_type": "ConstantOfShape"}
    assert report["read_backs"] == [{"name": "top", "op_type": "ArgMax", "needed_by": reader}]
    assert report["memory"]["depends_on_data"]
    text = command(*words)
    assert all(
        part in text for part in ("in 2 partitions", reason, 'Sin x1; first "s"', '"top" (ArgMax), for "y"')
    )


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
    assert memory["suggested_limit_bytes"] - memory["weight_bytes"] == pytest.approx(
        1.1 * memory["peak_bytes"], abs=1
    )
    assert (folder / "plan é.png").read_bytes().startswith(b"\x89PNG")


def test_the_memory_plot_names_the_model_and_its_largest_buffers(command, save, folder):
    model = parse("""g (float[N] x) => (float[] y) <int64[1] times = {64}> {
        t = Tile(x, times)  [peak] a = Exp(t)  b = ReduceSum(a)  c = Mul(x, b)
        [runner_up] d = Concat<axis = 0>(c, c)
        y = ReduceSum(d) }""")
    command("explain", save(model), "--plot", folder / "plan.svg")
    drawn = (folder / "plan.svg").read_text()
    assert all(
        part in drawn for part in ("mes modèles/modèle $1.onnx", '8.0 KiB  "peak"', '256 B  "runner_up"')
    )


def test_a_refusal_names_the_operators_domain(command, save):
    model = parse("g (float[N] x) => (float[] y) { y = com.microsoft.Gelu(x) }")
    assert "com.microsoft.Gelu x1" in command("explain", save(model), "--option", "exclude=Gelu")


@pytest.mark.parametrize("name", ["explain", "check", "profile"])
def test_an_exclusion_that_matches_nothing_warns(mixed, capfd, name):
    assert main([name, str(mixed), "--dim", "N=2", "--option", "exclude=Sine,Cos,s,Gemm"]) == 0
    (warning,) = (line for line in capfd.readouterr().err.splitlines() if not line.endswith("..."))
    assert warning.startswith('ort-mlx: warning: exclude names "Sine"')


UNEVEN = "g (float[N] x) => (float[] y) <int64[2] to = {5, -1}> { a = Exp(x) y = Reshape(a, to) }"


@pytest.mark.parametrize("name", ["check", "profile"])
def test_generated_inputs_that_fail_are_listed_with_advice(command, save, name):
    line = command(name, save(parse(UNEVEN)), status=2)
    assert all(part in line for part in ("x float32[32], random normal", "--dim", "--inputs"))


@pytest.mark.parametrize("graph", [UNEVEN, "g (float[] x) => (float[] y) { a = Exp(x) y = Neg(a) }"])
def test_explain_shows_partitions_even_without_a_run(save, capfd, graph):
    path = str(save(parse(graph)))
    assert main(["explain", path]) == 2
    out, err = capfd.readouterr()
    assert "2 of 2 nodes, in 1 partition\n" in out and "--inputs" in err
    assert main(["explain", path, "--json"]) == 2
    report = json.loads(capfd.readouterr().out)
    assert len(report["partitions"]) == 1 and report["memory"] is None and "--inputs" in report["error"]


@pytest.mark.parametrize("name", ["explain", "bench"])
def test_a_long_run_shows_its_inputs_and_ends_on_ctrl_c(save, name):
    model = parse("""g (float[N] x) => (float[] y) <int64 turns = {1000000000000}> {
        y = Loop<body = b (int64 i, bool go, float[] a) => (bool on, float[] s) {
            on = Identity(go) s = Sin(a) }>(turns, "", x) }""")
    # A shell's background jobs, such as a test run, ignore the signal.
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += "from ort_mlx.cli import main; sys.exit(main())"
    words = [sys.executable, "-c", code, name, save(model)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert any("x float32[32], random normal" in line for line in child.stderr)
            child.send_signal(signal.SIGINT)
            # The pipe closes only when the workers have gone too.
            assert "Traceback" not in child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode == 130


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
        assert row["fastest_seconds"] <= row["warm_seconds"] <= row["p95_seconds"]


def test_doctor_passes(command):
    report = command("doctor", "--json", "--option", "cache_limit_bytes=1000000")
    assert (report["device"]["backend"], report["budgets"]["cache_limit_bytes"]) == (BACKEND, 1000000)
    results = {test["name"]: test["result"] for test in report["tests"]}
    assert results.pop("wired limit") == "skipped" or BACKEND == "metal"
    assert list(results.values()) == ["passed"] * 4


def test_doctor_times_caches_both_ways_where_metals_rules_hold(device, monkeypatch):
    monkeypatch.setattr(cache_timing, "REPEATS", 1)
    timings = cache_timing.measure({"device": device})
    has_metals_rules = device == "cpu_as_gpu" or (device, BACKEND) == ("gpu", "metal")
    assert [timing["rows_in_use"] for timing in timings] == ([128, 2048] if has_metals_rules else [])
    for timing in timings:
        share_in_use = timing["rows_in_use"] / timing["capacity"]
        assert timing["copied_bytes"] == pytest.approx(timing["cache_bytes"] * share_in_use, rel=0.1)
        assert min(timing["wrapped_seconds"], timing["copied_seconds"]) > 0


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


@pytest.mark.parametrize("name", ["explain", "check", "bench", "profile"])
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
    assert "input 'x' is float64" in command("explain", mixed, "--inputs", file, status=2)
    assert "cannot generate" in command("explain", mixed, "--dim", f"N={2**60}", status=2)
    line = command("explain", mixed, "--option", "colour=red", status=2)
    assert line.startswith('ort-mlx: unknown option "colour"')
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
