"""Each rewrite fires where it should, stays out where it must, and keeps the CPU provider's answer."""

import re

import numpy as np
import pytest

from harness import UNOPTIMIZED, assert_close, counting, cpu_session, f32, i64, mlx_session, parse, rand


@pytest.fixture
def rewrites(device, capfd):
    """Checks a model on the feeds; returns its rewrites and the kernels of the first feed."""

    def run(model, *feeds):
        session = mlx_session(model, device, UNOPTIMIZED, verbose=1)
        (names,) = re.findall(r"rewrites: \[(.*)\]", capfd.readouterr().err)
        for feed in feeds:
            assert_close(session.run(None, feed), cpu_session(model, UNOPTIMIZED).run(None, feed))
        with counting() as work:
            session.run(None, feeds[0])
        return names, work["kernels"]

    return run


def layer_norm(axes="-1", variance_axes=None, square="Pow(centered, two)", extra="", gain=(8,)):
    return parse(
        f"""g (float[A, B, 8] x) => (float[A, B, 8] y{extra}) {{
            mean = ReduceMean<axes = [{axes}]>(x)
            centered = Sub(x, mean)
            squares = {square}
            variance = ReduceMean<axes = [{variance_axes or axes}]>(squares)
            shifted = Add(epsilon, variance)
            deviation = Sqrt(shifted)
            normal = Div(centered, deviation)
            scaled = Mul(gain, normal)
            y = Add(scaled, bias)
        }}""",
        opset=13,
        two=f32(2),
        four=f32(4),
        epsilon=f32(1e-3),
        gain=rand(*gain),
        bias=rand(8, seed=1),
    )


@pytest.mark.parametrize("form", [{}, {"axes": "2"}, {"square": "Mul(centered, centered)"}])
def test_layer_norm_becomes_one_call(rewrites, form):
    assert rewrites(layer_norm(**form), {"x": rand(2, 3, 8)}, {"x": rand(0, 3, 8)}) == ("layer norm x1", 1)


@pytest.mark.parametrize("form", [{"axes": "1"}, {"axes": "2, 0"}, {"gain": (3, 1)}])
def test_layer_norm_keeps_its_answer_on_other_axes_and_gains(rewrites, form):
    assert rewrites(layer_norm(**form), {"x": rand(2, 3, 8)})[0] == "layer norm x1"


@pytest.mark.parametrize(
    "form",
    [{"variance_axes": "1"}, {"square": "Pow(centered, four)"}, {"extra": ", float[A, B, 1] deviation"}],
)
def test_near_misses_of_layer_norm_are_left(rewrites, form):
    assert rewrites(layer_norm(**form), {"x": rand(2, 3, 8)})[0] == ""


def gelu(scaled="Div(x, root)", product="a = Mul(x, gate)\n y = Mul(a, half)", one=1):
    graph = f"""g (float[N] x, float[N] z) => (float[N] y) {{
        scaled = {scaled}
        e = Erf(scaled)
        gate = Add(e, one)
        {product}
    }}"""
    return parse(graph, opset=13, root=f32(2**0.5), inverse=f32(0.5**0.5), one=f32(one), half=f32(0.5))


@pytest.mark.parametrize(
    ("form", "fires"),
    [
        ({}, True),
        ({"scaled": "Mul(inverse, x)", "product": "a = Mul(half, x)\n y = Mul(gate, a)"}, True),
        ({"product": "a = Mul(gate, half)\n y = Mul(x, a)"}, True),
        ({"product": "a = Mul(z, gate)\n y = Mul(a, half)"}, False),
        ({"scaled": "Mul(x, root)"}, False),
        ({"one": 1.001}, False),
    ],
)
def test_gelu(rewrites, form, fires):
    found = rewrites(gelu(**form), {"x": 3 * rand(50), "z": rand(50, seed=1)})
    assert found == (("gelu x1", 1) if fires else ("", 5))


def attention(opset=13, axis=-1, extra=""):
    graph = f"""g (float[] q, float[] k, float[] v, float[] mask) => (float[] y{extra}) {{
        scores = MatMul(q, k)
        scaled = Div(scores, root)
        masked = Add(mask, scaled)
        weights = Softmax<axis = {axis}>(masked)
        y = MatMul(weights, v)
    }}"""
    return parse(graph, opset=opset, root=f32(3))


def heads(q=(2, 3, 5, 4), k=(2, 3, 4, 6), v=(2, 3, 6, 7), mask=(2, 1, 1, 6)):
    return {"q": rand(*q), "k": rand(*k), "v": rand(*v), "mask": rand(*mask)}


def test_attention_becomes_one_call_and_handles_every_shape(rewrites, device):
    hidden_rows = {**heads(), "mask": np.full((2, 1, 1, 6), np.finfo(np.float32).min)}
    odd = [
        heads((3, 5, 4), (3, 4, 6), (3, 6, 7), (5, 6)),
        heads(k=(4, 6), v=(1, 3, 6, 7)),
        heads((1, 3, 5, 4), (1, 3, 4, 6), (1, 3, 6, 7)),
        heads((2, 2, 3, 5, 4), (2, 2, 3, 4, 6), (2, 2, 3, 6, 7), ()),
        heads(q=(2, 3, 0, 4)),
    ]
    # The rest is the mask's formula, which all layers share, and which only a GPU fuses.
    assert rewrites(attention(), heads(), hidden_rows, *odd) == ("attention x1", 4 if device == "cpu" else 2)


@pytest.mark.parametrize("form", [{"axis": 2}, {"opset": 11, "axis": 2}, {"opset": 11, "axis": 3}])
def test_attention_keeps_the_softmax_axes(rewrites, form):
    assert rewrites(attention(**form), heads())[0] == "attention x1"


def test_attention_whose_weights_are_wanted_is_left(rewrites):
    assert rewrites(attention(extra=", float[] weights"), heads())[0] == ""


@pytest.mark.parametrize(("extra", "expected"), [("", ("linear x1", 1)), (", float[] product", ("", 2))])
def test_a_bias_joins_its_matmul(rewrites, extra, expected):
    graph = f"g (float[] x) => (float[] y{extra}) {{ product = MatMul(x, w)\n y = Add(b, product) }}"
    feeds = [{"x": rand(*shape, 4)} for shape in [(2, 3), (3,), (), (0, 2)]]
    assert rewrites(parse(graph, w=rand(4, 5), b=rand(5)), *feeds) == expected


def test_nothing_is_copied_between_convolutions(rewrites):
    model = parse(
        """g (float[N, 4, H, W] x) => (float[N, 8] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, w)
            d = Add(c, b)
            e = Mul(d, gain)
            f = Concat<axis = 1>(e, b)
            pooled = GlobalAveragePool(f)
            y = Reshape(pooled, rows)
        }""",
        w=rand(4, 4, 3, 3) / 6,
        gain=rand(4, 1, 1),
        rows=i64([0, -1]),
    )
    # One kernel for each of the first six nodes, and two for the mean. The weights take none.
    assert rewrites(model, {"x": rand(2, 4, 6, 5)}) == ("", 8)
