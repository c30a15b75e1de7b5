"""Threads, fork, exit and absurd sizes: the host process survives, and so do its sessions."""

import sys
import textwrap

import numpy as np
import onnxruntime as ort
import pytest

from support.harness import f32, in_new_process, measured, open_session, parse, placement

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = '''
import threading, time
from concurrent.futures import ThreadPoolExecutor
LAYER = parse("g (float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) y = Gelu(h) }", w=rand(64, 64))
FEED = {"x": rand(300, 64)}

def loop(body="next = Tanh(state)", result="next"):
    return parse(f"""g (int64 trips, float[N] x) => (float[N] y) {{
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N] state) => (bool go, float[N] {result})
            {{ {body} }}>
    }}""")

def in_background(session, feed):
    def work():
        with contextlib.suppress(Exception):
            while True:
                session.run(None, feed)
    threading.Thread(target=work, daemon=True).start()

ENDLESS = {"trips": i64(2**62), "x": rand(5)}
'''


def script(code):
    return PRELUDE + textwrap.dedent(code)


def test_endless_loops_starve_nobody_and_do_not_hold_up_exit():
    in_new_process(
        script("""
        in_background(mlx_session(loop(), "cpu"), ENDLESS)
        in_background(mlx_session(loop("", "state"), "cpu_as_gpu"), ENDLESS)
        while ort_mlx.counters()["kernels"] < 1000:
            time.sleep(0.01)
        for device in DEVICES:
            check(LAYER, device, FEED)
            check(loop(), device, {"trips": i64(20000), "x": rand(5)})
        assert ort_mlx.memory_stats()["active_bytes"] < 64 << 20
        """),
        timeout=120,
    )


def test_memory_statistics_do_not_wait_for_a_run():
    # No step of this run steps aside, so statistics that came in its turn would show it ended.
    seen = measured(
        script("""
        session = mlx_session(parse("g (float[N, N] x) => (y) { p = MatMul(x, x) y = Softmax(p) }"), "cpu")
        thread = threading.Thread(target=session.run, args=(None, {"x": rand(2048, 2048)}))
        thread.start()
        seen = 0
        while thread.is_alive():
            seen = max(seen, ort_mlx.memory_stats()["active_bytes"])
        print(seen)
        """)
    )
    assert seen >= 2048 * 2048 * 4


def test_a_failure_stays_in_its_own_run():
    in_new_process(
        script("""
        model = parse('''g (int64[N] a, int64[N] b) => (int64[N] y) { c = Sub(b, a) y = Div(a, c) }''')
        sessions = [mlx_session(model, device) for device in DEVICES]
        def work(index):
            a, session = rand(1 << 16, dtype=np.int64), sessions[index % len(sessions)]
            if index % 3:
                assert_close(session.run(None, {"a": a, "b": a + 1}), [a])
            else:
                with pytest.raises(Exception, match="division by zero"):
                    session.run(None, {"a": a, "b": a})
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(120)))
        """)
    )


@on_linux
def test_sessions_on_short_lived_threads_leak_neither_threads_nor_memory():
    threads, growth = measured(
        script("""
        def sessions(count):
            for _ in range(count // 8):
                with ThreadPoolExecutor(8) as pool:
                    list(pool.map(lambda n: check(LAYER, DEVICES[n % len(DEVICES)], FEED) and None, range(8)))
            time.sleep(0.2)
            return np.array([len(os.listdir("/proc/self/task")), resident_bytes()])
        warm = sessions(80)
        print((sessions(240) - warm).tolist())
        """)
    )
    assert threads <= 0
    assert growth < 16 << 20


@on_linux
def test_ten_thousand_runs_leave_memory_flat(device):
    growth = measured(
        script(f"""
        session, feeds = mlx_session(LAYER, {device!r}), [{{"x": rand(n, 64)}} for n in range(1, 6)]
        def runs(count):
            for index in range(count):
                session.run(None, feeds[index % 5])
            return resident_bytes()
        warm = runs(500)
        print(runs(10_000) - warm)
        """)
    )
    assert growth < 1 << 20


@pytest.mark.parametrize("leave", ["os._exit(0)", "sys.exit(0)"])
def test_a_forked_child_gets_advice_and_can_exit(leave):
    in_new_process(
        script(f"""
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        ort_mlx.append_to_session_options(options)
        load = lambda: ort.InferenceSession(LAYER.SerializeToString(), options, enable_fallback=False)
        session = load()
        want = session.run(None, FEED)
        if (child := os.fork()) == 0:
            for attempt in (lambda: session.run(None, FEED), load):
                with pytest.raises(Exception, match="start worker processes by spawning"):
                    attempt()
            with pytest.raises(RuntimeError):
                ort_mlx.memory_stats()
            del session
            {leave}
        assert os.waitpid(child, 0)[1] == 0
        assert_close(session.run(None, FEED), want)
        """),
        timeout=60,
    )


@on_linux
@pytest.mark.parametrize("use", ["Identity(wide)", "Relu(wide)", "ReduceMax<keepdims = 0>(wide)"])
def test_sizes_past_a_cap_on_memory_are_quick_errors(device, use):
    in_new_process(
        f"""
        import resource
        model = parse("g (float x, int64[2] dims) => (float[] y) {{ wide = Expand(x, dims) y = {use} }}")
        good = {{"x": f32(2), "dims": i64([3, 2])}}
        session = check(model, {device!r}, good)
        cap = int(Path("/proc/self/statm").read_text().split()[0]) * 4096 + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for dims in ([1 << 22, 1 << 22], [1 << 15, 1 << 15], [1 << 44, 1], [1 << 32, 1 << 32]):
            try:
                assert session.run(None, {{**good, "dims": i64(dims)}})[0] == 2
            except ort.capi.onnxruntime_pybind11_state.Fail as error:
                assert "MLX: node" in str(error)
        assert session.run(None, good)[0].max() == 2
        """
    )


def test_bodies_nest_as_deeply_as_onnx_runtime_loads_them(device):
    # ONNX Runtime 1.27 takes twice as long to load each further level, on any provider.
    depth = 24 if tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32) else 10
    body = "v0 = Neg(x)"
    for level in range(1, depth + 1):
        body = f"""v{level} = If(on) <then_branch = t () => (float v{level - 1}) {{ {body} }},
                                      else_branch = e () => (float w{level}) {{ w{level} = Abs(x) }}>"""
    session = open_session(parse(f"g (float x, bool on) => (float v{depth}) {{ {body} }}"), device=device)
    assert placement(session) == (1, [])
    assert session.run(None, {"x": f32(3), "on": np.array(True)})[0] == -3
