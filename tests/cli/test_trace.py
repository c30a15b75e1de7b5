import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.harness import (
    BACKEND,
    assert_close,
    cpu_session,
    i64,
    in_new_process,
    mlx_session,
    open_session,
    parse,
    rand,
)

GRAPH = "g (float[N, 64] x, float[M] b) => (float[N, 64] y) { a = Exp(x) y = Add(a, b) }"
FEED = {"x": rand(8, 64), "b": rand(64)}


def events(path, name=None):
    return [event for event in json.loads(path.read_bytes()) if name in (None, event["name"])]


def test_a_trace_has_nested_spans_and_memory_counters(device, tmp_path):
    path = tmp_path / "a trace é.json"
    session = mlx_session(parse(GRAPH), device, trace=str(path))
    assert len(events(path, "load")) == 1
    assert_close(session.run(None, FEED), cpu_session(parse(GRAPH)).run(None, FEED))
    (run,) = events(path, "run")
    ends = []
    for name in ("copy input", "build", "evaluate", "copy outputs"):
        span = events(path, name)[-1]
        assert span["ph"] == "X" and run["ts"] <= span["ts"]
        ends.append(span["ts"] + span["dur"])
    assert ends == sorted(ends) and ends[-1] <= run["ts"] + run["dur"]
    assert sorted(span["args"]["bytes"] for span in events(path, "copy input")) == [256, 2048]
    active = [event["args"]["active_bytes"] for event in events(path, "memory")]
    assert max(active) >= active[0] + 2048


def test_the_file_is_whole_after_every_run_also_a_failed_one(device, tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("older and longer " * 9999)
    session = mlx_session(parse(GRAPH), device, trace=str(path))
    for count in range(1, 7, 2):
        session.run(None, FEED)
        assert len(events(path, "run")) == count
        with pytest.raises(Exception, match="broadcast"):
            session.run(None, FEED | {"b": rand(3)})
        assert len(events(path, "run")) == count + 1
    assert len(events(path, "memory plan")) == 1


def test_sessions_share_a_file_by_any_name_and_others_stay_out_of_it(device, tmp_path):
    path = tmp_path / "trace.json"
    names = [str(path), f"{tmp_path}/./trace.json", ""]
    sessions = [mlx_session(parse(GRAPH), device, trace=name) for name in names]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda index: sessions[index % 3].run(None, FEED), range(30)))
    assert Counter(event["tid"] for event in events(path, "build")) == {1: 10, 2: 10}


LOOP = """g (int64 count, float[N, 64] x) => (float[N, 64] y) {
    y = Loop<body = body (int64 i, bool go, float[N, 64] state) => (bool again, float[N, 64] next) {
        again = Identity(go)
        h = MatMul(state, w)
        next = Tanh(h)
    }>(count, yes, x)
}"""


def test_sessions_that_take_turns_each_get_the_trace_that_they_get_alone(device, tmp_path):
    model = parse(LOOP, w=rand(64, 64) / 8, yes=np.array(True))

    def traced_run(name, count):
        path = tmp_path / f"{name} {count}.json"
        session = mlx_session(model, device, trace=str(path))

        def run():
            session.run(None, {"count": i64(count), "x": rand(2, 64)})
            return path

        return run

    def names(path):
        return Counter(event["name"] for event in events(path))

    # For a second after any short run, others evaluate more often.
    time.sleep(1.1)
    # A run steps aside only once it has had its turn, so the loops grow until the runs overlap.
    for count in (2000 * 2**n for n in range(10)):
        runs = [traced_run("first", count), traced_run("second", count + 700)]
        start = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda run: run(), runs)
        microseconds = 1e6 * (time.perf_counter() - start)
        if sum(events(path, "run")[0]["dur"] for path in (first, second)) > 1.5 * microseconds:
            break
    else:
        pytest.fail("the sessions never took turns")
    assert names(first)["submit"] > 1
    assert names(first) == names(traced_run("alone", count)())
    assert names(second) == names(traced_run("alone", count + 700)())


def test_names_stay_text(device, tmp_path):
    model = parse(GRAPH)
    name = 'a "\\ \n\x1b</script> é'
    model.graph.node[0].name = name
    open_session(model, device=device, exclude="Exp", trace=str(tmp_path / "t"))
    assert events(tmp_path / "t", "refusal")[0]["args"]["node"] == {
        "name": name,
        "op_type": "Exp",
        "domain": "ai.onnx",
    }


def test_the_plan_has_each_root_with_its_views_and_sizes_past_a_read_back(device, tmp_path):
    model = parse("""g (float[N, 64] x) => (float[] y) {
        a = Exp(x)  t = Transpose(a)  n = NonZero(t)  c = Cast<to = 1>(n)  y = Sqrt(c) }""")
    mlx_session(model, device, trace=str(tmp_path / "t")).run(None, {"x": rand(8, 64)})
    plan = events(tmp_path / "t", "memory plan")[0]["args"]
    lives = [(one["node"]["op_type"], one["bytes"], one["first"], one["last"]) for one in plan["buffers"]]
    assert lives == [("Exp", 2048, 0, 2), ("NonZero", 8192, 2, 3), ("Cast", 4096, 3, 4), ("Sqrt", 4096, 4, 4)]
    assert plan["buffers"][0]["views"] == [{"first": 1, "last": 2, "bytes": 2048}]
    assert plan["peak_bytes"] == max(plan["step_bytes"]) >= 8192 + 4096
    assert events(tmp_path / "t", "read back")


def test_the_plan_is_the_same_the_first_time_that_a_process_uses_a_formula(device, tmp_path):
    in_new_process(f"""
        model = parse("g (float[N] x) => (float[N] y) {{ y = Gelu(x) }}")
        for name in ("first", "second"):
            path = Path({str(tmp_path)!r}, name)
            mlx_session(model, {device!r}, trace=str(path)).run(None, {{"x": rand(99)}})
    """)
    first, second = (events(tmp_path / name, "memory plan")[0]["args"] for name in ("first", "second"))
    assert first["step_bytes"] == second["step_bytes"]


@pytest.mark.parametrize("name", ["missing/trace.json", "."])
def test_a_path_that_cannot_be_written_fails_session_creation(name, tmp_path):
    with pytest.raises(Exception, match=f"cannot write the trace to .*{tmp_path.name}.*directory"):
        open_session(parse(GRAPH), trace=f"{tmp_path}/{name}")


def with_warnings(path, before="", env=None):
    """Runs a session 50 times, and returns the warnings in ONNX Runtime's log."""
    code = f"""
        options = ort.SessionOptions()
        ort_mlx.append_to_session_options(options, {{"device": "cpu", "trace": {str(path)!r}}})
        session = ort.InferenceSession(parse({GRAPH!r}).SerializeToString(), options, enable_fallback=False)
        {before}
        for _ in range(50):
            session.run(None, {{"x": rand(8, 64), "b": rand(64)}})
    """
    return [
        line for line in in_new_process(code, env).stderr.splitlines() if "[W:" in line and "ort-mlx" in line
    ]


def test_a_file_that_fills_up_costs_one_warning_and_no_run(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
    (warning,) = with_warnings(tmp_path / "t", limit)
    assert "the trace ends here" in warning
    assert 0 < len(events(tmp_path / "t", "run")) < 50


def test_a_gpu_capture_off_metal_warns(tmp_path):
    (warning,) = with_warnings("", env={"ONNXRUNTIME_EP_MLX_GPU_CAPTURE": str(tmp_path / "run.gputrace")})
    assert "ONNXRUNTIME_EP_MLX_GPU_CAPTURE records only Metal's GPU" in warning and BACKEND in warning
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_number_of_runs(tmp_path):
    path = tmp_path / "t"
    code = f"""
        session = mlx_session(parse({GRAPH!r}), "cpu", trace={str(path)!r})
        feed, sizes = {{"x": rand(8, 64), "b": rand(64)}}, []
        for runs in (300, 2500):
            for _ in range(runs):
                session.run(None, feed)
            sizes.append(resident_bytes())
        print(sizes[1] - sizes[0])
    """
    assert int(in_new_process(code).stdout) < path.stat().st_size / 4
