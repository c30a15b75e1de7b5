"""Several sessions in one process: one memory limit, one copy of the weights, and short runs first."""

import gc
import threading

import numpy as np
import onnx
import pytest

import ort_mlx
from support.harness import (
    BACKEND,
    assert_close,
    counting,
    cpu_session,
    i64,
    measured,
    mlx_session,
    parse,
    rand,
)

MIB = 1 << 20

# It holds three tensors of its input's size at a time, for several turns.
LONG_RUN = """g (int64 trips, float[N] x) => (float y) {
    kept = Neg(x)
    last = Loop(trips, "", kept) <
        body = step (int64 i, bool go, float[N] state) => (bool go, float[N] next) { next = Sub(kept, state) }
    >
    y = ReduceMax<keepdims = 0>(last)
}"""


def test_eight_sessions_keep_a_limit_that_each_fits_alone(device):
    trips = 4 if device == "gpu" else 250
    alone, together = measured(f"""
        from concurrent.futures import ThreadPoolExecutor
        model = parse({LONG_RUN!r})
        sessions = [mlx_session(model, {device!r}, memory_limit_bytes={24 * MIB}) for _ in range(8)]
        feed = {{"trips": i64({trips}), "x": rand({MIB})}}
        peaks = []
        for count in (1, 8):
            ort_mlx.reset_peak_memory()
            results = list(ThreadPoolExecutor(count).map(lambda one: one.run(None, feed), sessions[:count]))
            assert all(result == [-feed["x"].min()] for result in results)
            peaks.append(ort_mlx.memory_stats()["peak_bytes"])
        print(peaks)
    """)
    assert max(alone, together) <= 24 * MIB


def test_a_run_that_alone_exceeds_the_limit_still_finishes(device):
    measured(f"""
        session = mlx_session(parse({LONG_RUN!r}), {device!r}, memory_limit_bytes=1)
        x = rand({MIB})
        assert session.run(None, {{"trips": i64(2), "x": x}}) == [-x.min()]
        print(0)
    """)


@pytest.mark.parametrize("limit", [{}, {"memory_limit_bytes": 1 << 30}])
def test_a_short_run_overtakes_a_long_one(limit):
    """The long run ends only when it is told to, so no clock decides this."""
    measured(f"""
        import threading
        long = mlx_session(parse({LONG_RUN!r}), "cpu", **{limit!r})
        short = mlx_session(parse("g (float[N] x) => (float[N] y) {{ y = Neg(x) }}"), "cpu")
        for _ in range(3):
            short.run(None, {{"x": rand(4)}})
        feed = {{"trips": i64(2**62), "x": rand({MIB})}}
        threading.Thread(target=long.run, args=(None, feed), daemon=True).start()
        while ort_mlx.memory_stats()["borrowed_bytes"] == 0:
            pass
        for _ in range(20):
            assert_close(short.run(None, {{"x": rand(4)}}), [-rand(4)])
        print(0)
    """)


def test_a_large_kernel_goes_in_pieces_only_while_a_small_session_is_active():
    alone, beside = measured("""
        model = parse("g (float[M, K] x) => (float[M, K] y) { y = MatMul(x, w) }", w=rand(1024, 1024))
        large = mlx_session(model, "cpu")
        small = mlx_session(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), "cpu")
        feed = {"x": rand(3000, 1024)}
        want = cpu_session(model).run(None, feed)
        evaluations = []
        for _ in range(2):
            with counting() as work:
                assert_close(large.run(None, feed), want, 1e-3)
            evaluations.append(work["evaluations"])
            for _ in range(10):
                small.run(None, {"x": rand(4)})
        print(evaluations)
    """)
    assert alone == 1
    assert beside >= 8


@pytest.mark.skipif(BACKEND == "cuda", reason="CUDA copies its inputs")
def test_the_callers_memory_is_counted_apart(device):
    session = mlx_session(parse(LONG_RUN), device)
    x = rand(MIB)
    run = threading.Thread(
        target=session.run, args=(None, {"trips": i64(4 if device == "gpu" else 100), "x": x})
    )
    run.start()
    seen = set()
    while run.is_alive():
        seen.add(ort_mlx.memory_stats()["borrowed_bytes"])
    assert seen - {0} == {x.nbytes}
    assert ort_mlx.memory_stats()["borrowed_bytes"] == 0


def test_a_limit_costs_a_decoder_step_the_same_at_any_capacity(device):
    evaluations = measured(f"""
        from support.decoding import Decoding, small_decoder
        session = mlx_session(small_decoder(4), {device!r}, memory_limit_bytes={4 * MIB})
        evaluations = []
        for capacity in (128, 8192):
            with counting() as work:
                Decoding(session, capacity).step([[1]])
            evaluations.append(work["evaluations"])
        print(evaluations)
    """)
    assert evaluations[0] == evaluations[1]


def active_bytes():
    gc.collect()
    return ort_mlx.memory_stats()["active_bytes"]


@pytest.mark.parametrize("is_external", [False, True])
def test_sessions_of_one_file_share_its_weights_until_it_changes(device, tmp_path, is_external):
    path = tmp_path / "model.onnx"
    feed = {"x": rand(1, 256, 4)}

    def save(weights):
        graph = "g (float[] x) => (float[] y) { a = Conv(x, w) y = Mul(a, gain) }"
        (tmp_path / "data").unlink(missing_ok=True)
        model = parse(graph, w=weights, gain=rand(1, 256, 2))
        onnx.save(model, path, save_as_external_data=is_external, location="data")
        return cpu_session(path).run(None, feed)

    weights = rand(256, 256, 3, seed=str(tmp_path))
    old = save(weights)
    before = active_bytes()
    sessions = [mlx_session(path, device) for _ in range(4)]
    assert weights.nbytes <= active_bytes() - before <= 1.1 * weights.nbytes

    weights[101, 77, 1] += 100
    new = save(weights)
    assert not np.allclose(old, new)
    assert_close(mlx_session(path, device).run(None, feed), new, 1e-3)
    del sessions[:3]
    assert_close(sessions[0].run(None, feed), old, 1e-3)
    del sessions
    assert active_bytes() == before


@pytest.mark.parametrize(
    "graph",
    [
        """g (float[T, 3] all) => (last, sums) {
            last, sums = Scan(zeros, all) <num_scan_inputs = 1, body = step (float[3] so_far, float[3] x)
                => (float[3] sum, float[3] copy) { sum = Add(so_far, x) copy = Identity(sum) }>
        }""",
        """g (int64 trips, float[3] x) => (last, products) {
            last, products = Loop(trips, "", x) <body = step (int64 i, bool go, float[3] state)
                => (bool go, float[3] next, float[3] product) { next = Sub(x, state) product = Mul(next, x) }>
        }""",
    ],
)
def test_a_loop_on_small_values_stays_on_the_host(device, graph):
    model = parse(graph, zeros=np.zeros(3, np.float32))
    inputs = {"all": rand(500, 3), "trips": i64(500), "x": rand(3)}
    feed = {value.name: inputs[value.name] for value in model.graph.input}
    with counting() as work:
        got = mlx_session(model, device).run(None, feed)
    assert_close(got, cpu_session(model).run(None, feed))
    assert work["kernels"] == 0
