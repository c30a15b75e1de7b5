"""The plan and the budgets on real memory. Process-wide figures are taken in new processes."""

import gc
import sys

import numpy as np
import onnx
import pytest

import ort_mlx
from support.harness import (
    BACKEND,
    UNOPTIMIZED,
    assert_close,
    counting,
    cpu_session,
    i64,
    in_float32,
    in_new_process,
    measured,
    mlx_session,
    node_model,
    open_session,
    parse,
    placement,
    rand,
)

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def active_bytes():
    gc.collect()
    return ort_mlx.memory_stats()["active_bytes"]


def peak_of(session, feed):
    """Over a first run, one that traces and one that replays."""
    before = active_bytes()
    ort_mlx.reset_peak_memory()
    for _ in range(3):
        session.run(None, feed)
    assert active_bytes() - before < 4096
    return ort_mlx.memory_stats()["peak_bytes"] - before


def late_buffers(device):
    """A GPU frees a step's operand from a completion handler, which can run after the next step has begun."""
    return 1 if device == "gpu" else 0


@pytest.mark.parametrize("offset", [0, 16, 4112])
@pytest.mark.parametrize("first", ["a = Relu(x)", "flat = Reshape(x, all)\n a = Relu(flat)"])
def test_a_large_input_is_borrowed_and_never_changed(device, first, offset):
    model = parse(
        f"g (float[] x) => (float y) {{ {first}\n y = ReduceMean<keepdims = 0>(a) }}", all=i64([-1])
    )
    block = np.empty(MIB + 2**15, np.uint8)
    start = -block.ctypes.data % 2**14 + offset
    x = block[start : start + MIB].view(np.float32).reshape(-1, 64)
    x[...] = rand(*x.shape)
    session = mlx_session(model, device)
    for _ in range(3):
        with counting() as work:
            got = session.run(None, {"x": x})
    np.testing.assert_array_equal(x, rand(*x.shape))
    assert_close(got, cpu_session(model).run(None, {"x": x}))
    assert work["copied_bytes"] == (x.nbytes if BACKEND == "cuda" else 0) + 4


def test_an_input_that_metal_could_not_wrap_is_copied_under_cpu_as_gpu():
    model = parse("g (float[N] x) => (float y) { y = ReduceMean<keepdims = 0>(x) }")
    x = rand(MIB)[1:]
    with counting() as work:
        assert_close(mlx_session(model, "cpu_as_gpu").run(None, {"x": x}), [np.asarray(x.mean())])
    assert work["copied_bytes"] == x.nbytes + 4


def test_an_input_is_intact_after_a_failed_run(device):
    model = parse("""
        g (float[N] x, float[M] other) => (float[N] y) {
            a = Relu(x)
            b = Sqrt(a)
            c = Mul(b, b)
            y = Add(c, other)
        }""")
    x = rand(5 * MIB)
    with pytest.raises(Exception, match="do not broadcast"):
        mlx_session(model, device).run(None, {"x": x, "other": rand(3)})
    np.testing.assert_array_equal(x, rand(5 * MIB))


def test_a_long_chain_holds_only_a_few_of_its_values(device):
    # Alternating sizes keep MLX from reusing an operand's buffer for the result.
    steps = "\n".join(
        f"v{n} = Cast<to = {6 if n % 2 else 5}>(w{n})\n w{n + 1} = Add(v{n}, v{n})" for n in range(20)
    )
    model = parse(f"g (int32[N] w0) => (int32[N] w20) {{ {steps} }}")
    x = np.ones(4 * MIB, np.int32)
    assert peak_of(mlx_session(model, device), {"w0": x}) <= (4 + late_buffers(device)) * x.nbytes


def test_small_views_do_not_keep_their_large_roots_alive(device):
    blocks = "\n".join(
        f"v{n + 1} = Add(v{n}, v{n})\n head{n} = Slice(v{n + 1}, zero, four)" for n in range(12)
    )
    heads = ", ".join(f"head{n}" for n in range(12))
    graph = f"g (float[N] v0) => (float[48] y) {{ {blocks}\n y = Concat<axis = 0>({heads}) }}"
    model = parse(graph, zero=i64([0]), four=i64([4]))
    session = mlx_session(model, device)
    feed = {"v0": rand(4 * MIB)}
    # The heads and the buffers' alignment take a few bytes beside the roots.
    assert peak_of(session, feed) <= (4 + late_buffers(device)) * feed["v0"].nbytes + 1024
    assert_close(session.run(None, feed), cpu_session(model).run(None, feed))


@pytest.mark.parametrize("order", [[1, 0, 2], [0, 2, 1]], ids=["transposed", "in order"])
@pytest.mark.parametrize("call", ["Concat<axis = 0>(past, {})", "Pad({}, none)", "Max({})"])
def test_a_node_that_changes_nothing_does_not_keep_a_slices_root_alive(device, call, order):
    """A decoder's first step joins an empty past to a slice of each layer's projection."""
    blocks = "\n".join(
        f"""part{n} = Slice(v{n}, zero, four, one)
            heads{n} = Transpose<perm = {order}>(part{n})
            present{n} = {call.format(f"heads{n}")}
            mean{n} = ReduceMean(present{n})
            v{n + 1} = Sub(v{n}, mean{n})"""
        for n in range(24)
    )
    presents = ", ".join(f"present{n}" for n in range(24))
    graph = f"g (float[N, K, 1] v0, float[P, Q, R] past) => ({presents}) {{ {blocks} }}"
    model = parse(graph, zero=i64([0]), one=i64([1]), four=i64([4]), none=i64([0] * 6))
    session = mlx_session(model, device, UNOPTIMIZED)
    feed = {"v0": rand(64, 64 << 10, 1), "past": rand(0, *np.take([64, 4, 1], order[1:]))}
    assert peak_of(session, feed) <= (5 + late_buffers(device)) * feed["v0"].nbytes
    assert_close(session.run(None, feed), cpu_session(model).run(None, feed))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's CPU has these kernels")
@pytest.mark.parametrize(
    ("op", "shapes"),
    [("Attention", [(64, 8, 32, 64)] * 3), ("LayerNormalization", [(16384, 64), (64,)])],
)
def test_a_half_precision_operand_is_widened_once(op, shapes):
    inputs = [rand(*shape, dtype=np.float16, seed=seed) for seed, shape in enumerate(shapes)]
    model, feed = node_model(op, inputs, opset=23)
    session = mlx_session(model, "cpu")
    # The operands and the result in float32, and the result again in float16.
    needed = 2 * sum(x.nbytes for x in inputs) + 3 * inputs[0].nbytes
    assert peak_of(session, feed) <= needed + (64 << 10)
    assert_close(session.run(None, feed), in_float32(op, inputs, opset=23), 1e-2)


def test_a_loops_scan_outputs_do_not_keep_every_state_alive(device):
    model = parse("""
        g (int64 trips, float[N] x) => (float[N] y, float[T] peaks) {
            y, peaks = Loop(trips, "", x) <
                body = step (int64 i, bool go, float[N] state) => (bool go, float[N] next, float peak) {
                    next = Neg(state)
                    peak = ReduceMax<keepdims = 0>(next)
                }
            >
        }""")
    session = mlx_session(model, device)
    feed = {"trips": i64(40), "x": rand(2 * MIB)}
    assert peak_of(session, feed) <= 10 * feed["x"].nbytes
    assert_close(session.run(None, feed), cpu_session(model).run(None, feed))


def test_partitions_share_one_copy_of_a_weight_and_free_it(device):
    w = rand(1024, 1024)
    model = parse(
        "g (float[N, K] x) => (float[N, K] y) { a = MatMul(x, w)\n b = Erf(a)\n y = MatMul(b, w) }", w=w
    )
    before = active_bytes()
    session = open_session(model, device=device, exclude="Erf")
    assert placement(session) == (2, ["Erf"])
    assert w.nbytes <= active_bytes() - before < 1.1 * w.nbytes
    del session
    assert active_bytes() == before


@on_linux
def test_forty_blocks_over_a_large_tensor_take_at_most_eight_of_them(device):
    blocks = "\n".join(
        f"""t{n} = Transpose(x{n})
            a{n}, b{n} = Split<axis = {n % 2}, num_outputs = 2>(t{n})
            c{n} = Sub(a{n}, b{n})
            d{n} = Mul(b{n}, half)
            e{n} = Concat<axis = {n % 2}>(d{n}, c{n})
            x{n + 1} = Add(e{n}, t{n})"""
        for n in range(40)
    )
    graph = f"g (float[A, B] x0) => (float[A, B] x40) {{ {blocks} }}"
    growth = measured(f"""
        session = mlx_session(parse({graph!r}, half=f32(0.5)), {device!r})
        x = np.full((2048, 4096), 1e-9, np.float32)
        idle = resident_bytes()
        for _ in range(2):
            session.run(None, {{"x0": x}})
        print((peak_resident_bytes() - idle) / x.nbytes)
    """)
    print(f"grew by {growth:.1f} tensors")
    assert growth <= 8


@on_linux
def test_external_weights_are_held_once_while_loading(device, tmp_path):
    layers = 30
    size = 16 * MIB
    steps = "\n".join(f"x{n + 1} = {'Conv' if n % 2 else 'Add'}(x{n}, w{n})" for n in range(layers))
    model = parse(f"g (float[] x0) => (float[] x{layers}) {{ {steps} }}")
    for n in range(layers):
        weight = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=[1024, 1024, 2, 2])
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "weights", "offset": n * size, "length": size}.items():
            weight.external_data.add(key=key, value=str(value))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(layers * size)
        # Equal weights would be held only once.
        for n in range(layers):
            file.seek(n * size)
            file.write(bytes([n]))
    growth = measured(f"""
        idle = resident_bytes()
        session = mlx_session({str(tmp_path / "model.onnx")!r}, {device!r})
        print((peak_resident_bytes() - idle) / {layers * size})
    """)
    print(f"grew by {growth:.2f} times the weights")
    assert 1 <= growth <= 1.25


SQUARES = 'parse("g (float[N] x) => (float[M] y) { a = Mul(x, x) \\n y = Concat<axis = 0>(a, x) }")'


def test_budgets_apply_only_when_asked_and_outlive_their_session():
    stats = measured(f"""
        seen = [ort_mlx.memory_stats()]
        for limit in (1 << 30, 0):
            mlx_session({SQUARES}, "cpu_as_gpu", cache_limit_bytes=limit).run(None, {{"x": rand(1 << 22)}})
            seen.append(ort_mlx.memory_stats())
        mlx_session({SQUARES}, "cpu", {{"ep.mlx.memory_limit_bytes": "123456789"}})
        with pytest.raises(Exception, match="memory_limit_bytes"):
            mlx_session({SQUARES}, "cpu", cache_limit_bytes=7, memory_limit_bytes="-1")
        print(json.dumps([*seen, ort_mlx.memory_stats()]))
    """)
    budgets = [[one[f"{name}_limit_bytes"] for name in ("wired", "cache", "memory")] for one in stats]
    assert budgets == [[None, None, None], [None, 1 << 30, None], [None, 0, None], [None, 0, 123456789]]
    assert stats[1]["cache_bytes"] >= 48 * MIB
    assert stats[2]["cache_bytes"] == 0


@pytest.mark.skipif(BACKEND == "metal", reason="Metal honours the wired limit")
def test_an_ignored_wired_limit_warns_and_changes_are_logged():
    code = f"""
        options = ort.SessionOptions()
        ort_mlx.append_to_session_options(options, {{"cache_limit_bytes": 5}})
        ort.InferenceSession({SQUARES}.SerializeToString(), options, enable_fallback=False)
        assert ort_mlx.memory_stats()["wired_limit_bytes"] == 4096
    """
    wired = {"ONNXRUNTIME_EP_MLX_WIRED_LIMIT_BYTES": "4096"}
    assert "wired_limit_bytes has no effect" in in_new_process(code, wired).stderr
    assert "cache limit: 5 bytes, was " in in_new_process(code, {**wired, "RUST_LOG": "debug"}).stderr


def test_without_a_budget_the_cache_serves_repeated_runs_and_does_not_pile_up():
    repeated, varied, closed = measured(f"""
        session = mlx_session({SQUARES}, "cpu_as_gpu")
        def cache_after(size):
            session.run(None, {{"x": np.ones(size, np.float32)}})
            return ort_mlx.memory_stats()["cache_bytes"]
        repeated = min(cache_after(1 << 22) for _ in range(4))
        varied = max(cache_after((1 << 22) - 20000 * n) for n in range(30))
        cache_after(1 << 22)
        del session
        print([repeated, varied, ort_mlx.memory_stats()["cache_bytes"]])
    """)
    assert 48 * MIB <= repeated <= varied <= 96 * MIB
    assert closed <= 16 * MIB
