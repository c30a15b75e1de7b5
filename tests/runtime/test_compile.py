"""Segments are compiled when they come up again, and a replay does all that building them again would."""

import numpy as np
import pytest

import ort_mlx
from support.harness import (
    assert_close,
    counting,
    cpu_session,
    f32,
    i64,
    measured,
    mlx_session,
    parse,
    rand,
)

LAYER = "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)\n a = Tanh(h)\n y = Add(a, x) }"


def run_all(model, device, feeds, **options):
    """Checks each feed on one session, and returns how far each run moved the counters."""
    session = mlx_session(model, device, **{"compile": "on", **options})
    reference = cpu_session(model)
    works = []
    for feed in feeds:
        with counting() as work:
            assert_close(session.run(None, feed), reference.run(None, feed))
        works.append(work)
    return {name: [work[name] for work in works] for name in works[0]}


def rows(*counts):
    return [{"x": rand(count, 8, seed=seed)} for seed, count in enumerate(counts)]


@pytest.mark.parametrize("option", ["auto", "on", "off"])
def test_a_shape_is_compiled_the_second_time_and_a_replay_counts_its_kernels(device, option):
    work = run_all(parse(LAYER, w=rand(8, 8)), device, rows(2, 3, 2, 2, 3, 3, 2), compile=option)
    is_on = option != "off"
    assert work["retraces"] == [0, 0, is_on, 0, is_on, 0, 0]
    assert 0 < work["kernels"][0] <= 3
    assert work["kernels"] == work["kernels"][:1] * 7


def test_a_bad_value_names_the_valid_ones():
    with pytest.raises(Exception, match=r"compile.*auto, on or off"):
        mlx_session(parse(LAYER, w=rand(8, 8)), "cpu", compile="1")


def test_the_least_recently_used_trace_is_evicted(device):
    counts = [count for count in range(1, 10) for _ in range(2)]
    work = run_all(parse(LAYER, w=rand(8, 8)), device, rows(*counts, 2, 9, 1, 1))
    assert work["retraces"] == [0, 1] * 9 + [0, 0, 0, 1]


def test_a_freed_trace_is_never_replayed_for_another_model(device):
    for op in ["Tanh", "Sigmoid", "Abs", "Neg"] * 4:
        assert run_all(parse(LAYER.replace("Tanh", op), w=rand(8, 8)), device, rows(2, 2, 2))["retraces"][1]


def test_host_values_are_part_of_the_key(device):
    model = parse("g (float[N] x, int64[2] to) => (float[A, B] y) { a = Exp(x)\n y = Reshape(a, to) }")
    feeds = [{"x": rand(6, seed=n), "to": i64([2, 3] if n < 3 else [3, 2])} for n in range(6)]
    assert run_all(model, device, feeds)["retraces"] == [0, 1, 0] * 2


@pytest.mark.parametrize("indices", ["Identity(ids)", "Unsqueeze(ids, zero)", "Neg(ids)"])
@pytest.mark.parametrize("count", [2, 300])
def test_a_bad_index_fails_a_replay_and_names_its_node(device, indices, count):
    model = parse(
        f"""g (float[4] x, int64[N] ids) => (float[] y) {{
            table = Exp(x)
            at = {indices}
            [pick] picked = Gather(table, at)
            y = Sqrt(picked)
        }}""",
        zero=i64([0]),
    )
    session = mlx_session(model, device, compile="on")
    good = {"x": rand(4), "ids": np.arange(count) % 4}
    for _ in range(3):
        session.run(None, good)
    with pytest.raises(Exception, match=r'node "pick" \(Gather\).* outside \[-4, 3\]'):
        session.run(None, {**good, "ids": good["ids"] << 40})
    assert_close(session.run(None, good), cpu_session(model).run(None, good))


def test_a_zero_divisor_fails_a_replay(device):
    model = parse("g (int32[N] a, int32[N] b) => (int32[N] y) { c = Neg(a)\n [share] y = Div(c, b) }")
    session = mlx_session(model, device, compile="on")
    a = np.int32([6, 8])
    for _ in range(3):
        assert_close(session.run(None, {"a": a, "b": np.int32([2, 4])}), [np.int32([-3, -2])])
    with pytest.raises(Exception, match=r'node "share" \(Div\).*zero'):
        session.run(None, {"a": a, "b": np.int32([2, 0])})


def test_random_numbers_stay_fresh_and_follow_the_uncompiled_sequence(device):
    model = parse(
        "g (float[N] x) => (float[N] y) { a = Exp(x)\n r = RandomUniformLike<seed = 1.0>(a)\n y = Add(r, a) }"
    )
    sessions = [mlx_session(model, device, compile=option) for option in ("on", "off")]
    on, off = ([session.run(None, {"x": rand(9)})[0] for _ in range(5)] for session in sessions)
    assert_close(on, off)
    assert len({draw.tobytes() for draw in on}) == 5


def test_a_read_back_ends_a_segment(device):
    model = parse(
        """g (float[N] x) => (float[] y) {
            a = Relu(x)
            at = NonZero(a)
            picked = Gather(a, at)
            y = Exp(picked)
        }"""
    )
    feeds = [{"x": f32(x)} for x in ([1, -1, 2], [-1, 3, 1], [2, 1, -1], [1, 2, 3], [-1, -1, -1])]
    work = run_all(model, device, feeds)
    assert work["retraces"][1] and not any(work["retraces"][2:])
    assert work["read_backs"] == [1] * 5


def test_a_loop_body_is_traced_once(device):
    model = parse(
        """g (int64 count, float[N, 8] x) => (float[N, 8] y) {
            y = Loop<body = body (int64 i, bool go, float[N, 8] state) => (bool again, float[N, 8] next) {
                again = Identity(go)
                h = MatMul(state, w)
                next = Tanh(h)
            }>(count, yes, x)
        }""",
        w=rand(8, 8) / 4,
        yes=np.array(True),
    )
    assert run_all(model, device, [{"count": i64(20), "x": rand(2, 8)}] * 2)["retraces"] == [1, 0]


def test_convolutions_stay_channels_last_from_one_segment_to_the_next(device):
    layers = "\n".join(
        f"c{n} = Conv<pads = [1, 1, 1, 1]>(x{n}, w)\n x{n + 1} = Tanh(c{n})" for n in range(60)
    )
    model = parse(
        f"g (float[N, 4, H, W] x0) => (float[N, 4, H, W] x60) {{ {layers} }}", w=rand(4, 4, 3, 3) / 8
    )
    work = run_all(model, device, [{"x0": rand(1, 4, 5, 6, seed=seed)} for seed in range(3)])
    assert work["retraces"][0] == work["retraces"][2] == 0
    assert work["retraces"][1] > 1, "the model is too short for several segments"
    # The last kernel puts the output's channels first. A replay lacks it if the order was forgotten.
    assert work["kernels"] == work["kernels"][:1] * 3
    assert work["kernels"][0] <= 121
    assert max(work["evaluations"]) <= 4


def test_constants_keep_every_digit(device):
    model = parse("g (float[N] x) => (bool[N] y) { a = Abs(x)\n y = Equal(a, c) }", c=f32(1 + 2**-23))
    assert run_all(model, device, [{"x": f32([1, 1 + 2**-23])}] * 3)["retraces"] == [0, 1, 0]


def test_traces_share_the_weights_and_keep_nothing_of_a_run(device):
    w = rand(1024, 1024)
    before = ort_mlx.memory_stats()["active_bytes"]
    session = mlx_session(parse(LAYER.replace("8", "1024"), w=w), device, compile="on")
    for count in (64, 64, 64, 32, 32):
        session.run(None, {"x": rand(count, 1024)})
    assert ort_mlx.memory_stats()["active_bytes"] - before <= w.nbytes + 4096
    del session
    assert ort_mlx.memory_stats()["active_bytes"] <= before


@pytest.mark.parametrize("env", [{"PATH": ""}, {}])
def test_a_segment_that_mlx_does_not_keep_falls_back_and_is_not_tried_again(env):
    retraces = measured(
        f"""
        model, seen = parse({LAYER!r}, w=rand(8, 8)), []
        session = mlx_session(model, "cpu", compile="on")
        for count in (2, 2, 2, 3, 3, 3):
            feed = {{"x": rand(count, 8, seed=len(seen))}}
            assert_close(session.run(None, feed), cpu_session(model).run(None, feed))
            seen.append(ort_mlx.counters()["retraces"])
        print(seen)
        """,
        env,
    )
    # On the CPU, MLX keeps traces only if it finds a C++ compiler, although it never runs it for these.
    assert retraces == ([0, 1, 1, 1, 1, 1] if env else [0, 1, 1, 1, 2, 2])
