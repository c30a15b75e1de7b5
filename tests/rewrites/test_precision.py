"""Float16 statistics are computed in float32, and the `precision` option changes the type of the rest."""

import numpy as np
import pytest

import ort_mlx
from support.harness import (
    UNOPTIMIZED,
    assert_close,
    assert_gives,
    counting,
    cpu_session,
    f32,
    i64,
    mlx_session,
    open_session,
    parse,
    placement,
    rand,
)

ROOT = "shifted = Add(mean, epsilon)  root = Sqrt(shifted)  y = Div(x, root)"
NORMS = {
    "power": f"squares = Pow(x, two)  mean = ReduceMean(squares, last)  {ROOT}",
    "two names": f"""size = Abs(x)  same = Abs(x)  squares = Mul(size, same)
        mean = ReduceMean(squares, last)  {ROOT}""",
    "sum over a count": f"""squares = Mul(x, x)  sum = ReduceSum(squares, last)  dims = Shape<start = -1>(x)
        count = CastLike(dims, x)  mean = Div(sum, count)  {ROOT}""",
    "reshaped": f"""squares = Mul(x, x)  wider = Unsqueeze(squares, last)  sum = ReduceMean(wider, inner)
        mean = Squeeze(sum, last)  {ROOT}""",
    "negative power": """sum = ReduceSumSquare(x, last)  shifted = Max(sum, epsilon)
        factor = Pow(shifted, inverse_root)  y = Mul(factor, x)""",
    "reciprocal first": """squares = Pow(x, two)  mean = ReduceMean(squares, last)  inverse = Reciprocal(mean)
        factor = Sqrt(inverse)  y = Mul(x, factor)""",
    "moments": """mean = ReduceMean(x, last)  squares = Mul(x, x)  second = ReduceMean(squares, last)
        first = Mul(mean, mean)  variance = Sub(second, first)  root = Sqrt(variance)  centered = Sub(x, mean)
        y = Div(centered, root)""",
    "plain sum": "size = Abs(x)  sum = ReduceSum(size, last)  share = Div(x, sum)  y = Mul(share, two)",
}


def typed(lines, dtype, **constants):
    name = {np.float16: "float16", np.float32: "float"}[dtype]
    numbers = {"two": 2, "epsilon": [1e-5], "inverse_root": -0.5, **constants}
    numbers = {key: np.float16(value).astype(dtype) for key, value in numbers.items()}
    return parse(
        f"g ({name}[N, W] x) => ({name}[] y) {{ {lines} }}", last=i64([-1]), inner=i64([-2]), **numbers
    )


def through_float32(lines, x, **constants):
    (y,) = cpu_session(typed(lines, np.float32, **constants)).run(None, {"x": f32(x)})
    return [np.float16(y)]


@pytest.mark.parametrize("spelling", NORMS)
def test_a_float16_norm_survives_outliers_in_any_spelling(device, spelling):
    x = np.float16(rand(4, 32))
    x[1, 5] = 700
    x[2] = x[2] * 3000 + 9000
    x[3] /= 2**12
    session = mlx_session(typed(NORMS[spelling], np.float16), device, UNOPTIMIZED)
    assert_gives(session, {"x": x}, through_float32(NORMS[spelling], x))


def test_what_follows_a_norm_stays_in_float16():
    def kernels(lines):
        session = mlx_session(typed(lines, np.float16), "cpu_as_gpu", UNOPTIMIZED)
        with counting() as work:
            session.run(None, {"x": np.float16(rand(4, 32))})
        return work["kernels"]

    norm = NORMS["two names"]
    assert kernels(norm.replace("y =", "unit =") + " y = Add(unit, epsilon)") == kernels(norm) + 1


def test_float32_precision_keeps_what_overflows_float16(device):
    lines = """large = MatMul(x, w)  larger = Exp(x)  same = CastLike(larger, x)  sum = Add(large, same)
        size = Abs(sum)  y = Log(size)"""
    w = rand(32, 32) * 9000
    x = np.float16(rand(3, 32) * 8)
    model = typed(lines, np.float16, w=w)
    assert np.isinf(mlx_session(model, device).run(None, {"x": x})[0]).any()
    assert_gives(mlx_session(model, device, precision="float32"), {"x": x}, through_float32(lines, x, w=w))


def test_float32_precision_reaches_into_branches(device):
    branch = "g () => (float16[] z) { large = Exp(x)  z = Log(large) }"
    graph = f"""g (float16[N] x, bool c) => (float16[N] y) {{
        y = If<then_branch = {branch}, else_branch = {branch}>(c)
    }}"""
    feed = {"x": np.float16([1, 20]), "c": np.array(True)}
    assert_close(mlx_session(parse(graph), device, precision="float32").run(None, feed), [feed["x"]])


def test_float32_precision_keeps_the_type_of_a_sequence(device):
    graph = """g (float16[N] x) => (seq(float16[N]) both) {
        large = Exp(x)  same = Log(large)  first = SequenceConstruct(same)  both = SequenceInsert(first, x)
    }"""
    x = np.float16([1, 20])
    session = open_session(parse(graph), device=device, precision="float32")
    assert placement(session)[0] == 1
    assert_close(session.run(None, {"x": x})[0], [x, x])
    joined = graph.replace("seq(float16[N]) both", "float16[] y").replace(
        "}", "y = ConcatFromSequence<axis = 0>(both) }"
    )
    session = mlx_session(parse(joined), device, precision="float32")
    assert_gives(session, {"x": x}, [np.concatenate([x, x])])


def test_float16_precision_halves_the_weights_and_keeps_the_types(device):
    graph = """g (float[] x) => (float[] y) {
        maps = Conv(x, kernels)  positive = Relu(maps)  flat = Flatten(positive)  y = MatMul(flat, w)
    }"""
    weights = {"kernels": rand(32, 16, 3, 3) / 12, "w": rand(512, 1024) / 20}
    model = parse(graph, **weights)
    feed = {"x": rand(2, 16, 6, 6)}
    before = ort_mlx.memory_stats()["active_bytes"]
    session = mlx_session(model, device, precision="float16")
    assert ort_mlx.memory_stats()["active_bytes"] - before < 0.6 * sum(one.nbytes for one in weights.values())
    assert_gives(session, feed, cpu_session(model).run(None, feed), 1e-2)
    (y,) = session.run(None, feed)
    np.testing.assert_array_equal(y, np.float16(y))


def test_float16_precision_leaves_positions_and_large_weights_alone(device):
    graph = """g (int64[] positions, float[] x) => (float[] angles, float[] y) {
        floats = Cast<to = 1>(positions)  column = Unsqueeze(floats, last)  angles = MatMul(column, rates)
        y = MatMul(x, large)
    }"""
    model = parse(graph, last=i64([-1]), rates=f32([[1, 0.37]]), large=f32([[1e6], [3]]))
    feed = {"positions": i64([4097, 70001]), "x": f32([[1e-3, 1]])}
    assert_gives(mlx_session(model, device, precision="float16"), feed, cpu_session(model).run(None, feed))


@pytest.mark.parametrize("size", [8, 64])
def test_float16_precision_keeps_a_wholly_masked_row_finite(device, size):
    graph = """g (float[] q, float[] k, float[] v, float[] mask) => (float[] y) {
        scores = MatMul(q, k)  logits = Add(scores, mask)  weights = Softmax(logits)  y = MatMul(weights, v)
    }"""
    mask = f32([[0, 0, 0, 0, 1, 1], [1] * 6]).reshape(2, 1, 1, 6) * np.finfo(np.float32).min
    feed = {"q": rand(2, 2, 9, size) / 4, "k": rand(2, 2, size, 6), "v": rand(2, 2, 6, size), "mask": mask}
    (got,) = mlx_session(parse(graph), device, precision="float16").run(None, feed)
    assert np.isfinite(got).all()
    assert_close([got[0]], [cpu_session(parse(graph)).run(None, feed)[0][0]], 1e-2)


def test_an_unknown_precision_is_an_error():
    message = "must be model, float32 or float16"
    with pytest.warns(RuntimeWarning, match=message), pytest.raises(Exception, match=message):
        open_session(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), precision="half")
