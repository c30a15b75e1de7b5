"""Each rewrite fires where it should, stays out where it must, and keeps the CPU provider's answer."""

import numpy as np
import pytest

from support.harness import AtMost, f32, i64, parse, rand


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
def test_near_misses_are_not_taken_for_layer_norm(rewrites, form):
    assert rewrites(layer_norm(**form), {"x": rand(2, 3, 8)})[0] == (
        "rms norm x1" if "variance_axes" in form else ""
    )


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


def tanh_gelu(inner, coefficient=0.044715):
    graph = f"""g (float[N] x) => (float[N] y) {{
        {inner}
        t = Tanh(inner)
        gate = Add(t, one)
        a = Mul(x, half)
        y = Mul(a, gate)
    }}"""
    constants = {"one": 1, "half": 0.5, "three": 3, "c": coefficient, "root": (2 / np.pi) ** 0.5}
    return parse(graph, **{name: f32(value) for name, value in constants.items()})


@pytest.mark.parametrize(
    "inner",
    [
        "cube = Pow(x, three)\n b = Mul(cube, c)\n d = Add(x, b)\n inner = Mul(d, root)",
        "s = Mul(x, x)\n cube = Mul(x, s)\n b = Mul(c, cube)\n d = Add(b, x)\n inner = Mul(root, d)",
        "r = Mul(x, root)\n s = Mul(x, c)\n b = Mul(s, x)\n d = Add(b, one)\n inner = Mul(r, d)",
    ],
)
def test_tanh_gelu(rewrites, inner):
    names, kernels = rewrites(tanh_gelu(inner), {"x": 3 * rand(50)})
    assert names == "gelu x1"
    assert kernels == 1
    assert rewrites(tanh_gelu(inner, 0.045), {"x": 3 * rand(50)})[0] == ""


def rms_norm(normal="normal = Div(x, root)", axes=-1, gain=(8,), half=False):
    kind, dtype = ("float16", np.float16) if half else ("float", np.float32)
    graph = f"""g ({kind}[A, B, 8] given, float[A, B, 8] z) => ({kind}[A, B, 8] y) {{
        x = Cast<to = 1>(given)
        squares = Pow(x, two)
        mean = ReduceMean(squares, axes)
        shifted = Add(mean, epsilon)
        root = Sqrt(shifted)
        {normal}
        narrow = Cast<to = {10 if half else 1}>(normal)
        y = Mul(gain, narrow)
    }}"""
    constants = {"one": f32(1), "two": f32(2), "epsilon": f32(1e-3), "gain": rand(*gain, dtype=dtype)}
    # The squares of these would overflow half precision.
    feeds = [{"given": 300 * rand(a, 3, 8, dtype=dtype), "z": rand(a, 3, 8)} for a in (2, 1)]
    return parse(graph, axes=i64([axes]), **constants), *feeds


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    "normal",
    [
        "normal = Div(x, root)",
        "inverse = Div(one, root)\n normal = Mul(x, inverse)",
        "inverse = Reciprocal(root)\n normal = Mul(inverse, x)",
    ],
)
def test_rms_norm_becomes_one_call(rewrites, normal, half):
    names, kernels = rewrites(*rms_norm(normal, half=half))
    # In float32, the cast that does nothing keeps the gain apart.
    assert (names, kernels) == ("rms norm x1", AtMost(1 if half else 2))


@pytest.mark.parametrize("form", [{"axes": 1}, {"gain": (3, 1)}])
def test_rms_norm_keeps_its_answer_on_other_axes_and_gains(rewrites, form):
    assert rewrites(*rms_norm(**form, half=True))[0] == "rms norm x1"


@pytest.mark.parametrize("normal", ["normal = Div(z, root)", "i = Div(two, root)\n normal = Mul(x, i)"])
def test_near_misses_of_rms_norm_are_left(rewrites, normal):
    assert rewrites(*rms_norm(normal))[0] == ""


def rotary(axis=-1, split=2, straight="x", parts="negated, lower"):
    graph = f"""g (float[] x, float[] z, float[] cos, float[] sin) => (float[] y) {{
        lower = Slice(x, zero, split, axis)
        upper = Slice(x, split, end, axis)
        negated = Neg(upper)
        rotated = Concat<axis = {axis}>({parts})
        a = Mul({straight}, cos)
        b = Mul(rotated, sin)
        y = Add(a, b)
    }}"""
    model = parse(graph, zero=i64([0]), split=i64([split]), end=i64([99]), axis=i64([axis]))
    shapes = [[(2, 3, 5, 4), (2, 1, 5, 4)], [(5, 4), (2, 5, 4)], [(2, 5, 4), (5, 1)], [(0, 5, 4), (4,)]]
    return model, *(
        {"x": rand(*x), "z": rand(*x, seed=1), "cos": rand(*table, seed=2), "sin": rand(*table, seed=3)}
        for x, table in shapes
    )


def test_rotary_becomes_one_kernel_on_a_gpu(rewrites):
    assert rewrites(*rotary()) == ("rotary x1", 1)


@pytest.mark.parametrize("form", [{"axis": -2}, {"split": 1}])
def test_rotary_keeps_its_answer_on_other_axes_and_uneven_parts(rewrites, form):
    assert rewrites(*rotary(**form))[0] == "rotary x1"


@pytest.mark.parametrize("form", [{"straight": "z"}, {"parts": "lower, negated"}])
def test_near_misses_of_rotary_are_left(rewrites, form):
    assert rewrites(*rotary(**form))[0] == ""


@pytest.mark.parametrize(("gated", "names"), [("x", "silu x1"), ("z", "")])
def test_silu(rewrites, gated, names):
    model = parse(f"g (float[] x, float[] z) => (float[] y) {{ s = Sigmoid(x)\n y = Mul({gated}, s) }}")
    assert rewrites(model, {"x": rand(2, 5), "z": rand(2, 5, seed=1)})[0] == names


@pytest.mark.parametrize(
    ("extra", "expected"), [("", ("linear x1", 1)), (", float[] product", ("", AtMost(2)))]
)
def test_a_bias_joins_its_matmul(rewrites, extra, expected):
    graph = f"g (float[] x) => (float[] y{extra}) {{ product = MatMul(x, w)\n y = Add(b, product) }}"
    feeds = [{"x": rand(*shape, 4)} for shape in [(2, 3), (3,), (), (0, 2)]]
    assert rewrites(parse(graph, w=rand(4, 5), b=rand(5)), *feeds) == expected


def test_a_residual_and_a_scale_join_a_layers_matmul(rewrites):
    graph = "g (float[] x, float[] z) => (float[] y) { p = MatMul(x, w)\n s = Add(z, p)\n y = Mul(s, c) }"
    shapes = [[(1, 1, 4), (1, 1, 5)], [(2, 3, 4), (2, 3, 5)], [(3, 4), (3, 5)], [(3, 4), (2, 1, 1)]]
    feeds = [{"x": rand(*x), "z": rand(*z)} for x, z in shapes]
    assert rewrites(parse(graph, w=rand(4, 5), c=f32(0.3)), *feeds) == ("linear x1", 1)
    computed = graph.replace("float[] z", "float[] z, float[] w")
    assert rewrites(parse(computed, c=f32(0.3)), {**feeds[0], "w": rand(4, 5)}) == ("", AtMost(3))


def test_a_layer_that_arrives_as_gemm_takes_a_kernel_and_its_activation_another(rewrites):
    model = parse(
        """g (float[2, 3, 4] x) => (float[2, 3, 5] y) {
            flat = Reshape(x, rows)
            product = Gemm(flat, w, b)
            whole = Reshape(product, back)
            y = Relu(whole)
        }""",
        w=rand(4, 5),
        b=rand(5),
        rows=i64([6, 4]),
        back=i64([2, 3, 5]),
    )
    assert rewrites(model, {"x": rand(2, 3, 4)}) == ("", AtMost(2))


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
    assert rewrites(model, {"x": rand(2, 4, 6, 5)}) == ("", AtMost(8))
