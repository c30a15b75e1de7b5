"""Products and convolutions whose constant weights Linux's CPU packs, and the formulas that end them."""

import json
import random
import sys

import numpy as np
import pytest

from support.harness import (
    BACKEND,
    UNOPTIMIZED,
    assert_close,
    counting,
    cpu_session,
    f32,
    measured,
    mlx_session,
    node_model,
    parse,
    rand,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these kernels")


def agrees(model, feed, tolerance=1e-4):
    got = mlx_session(model, "cpu", UNOPTIMIZED).run(None, feed)
    assert_close(got, cpu_session(model).run(None, feed), tolerance)


def random_convolution(draw):
    """The shapes of an input and its weights, and the node's attributes."""
    rank = draw.choice([1, 2, 2, 3])
    groups = draw.choice([1, 1, 2, 37])
    inputs = draw.choice([1, 3, 8, 20] if groups > 1 else [1, 3, 8, 32, 50])
    outputs = draw.choice([1, 2, 17] if groups > 2 else [1, 16, 24, 33, 70])
    kernel = [draw.randint(1, 3) for _ in range(rank)]
    attributes = {
        "group": groups,
        "strides": [draw.choice([1, 1, 2, 3]) for _ in kernel],
        "dilations": [draw.choice([1, 1, 2]) for _ in kernel],
        "pads": [draw.randint(0, 3) for _ in 2 * kernel],
    }
    image = [draw.randint(5, [0, 150, 17, 7][rank]) for _ in kernel]
    return (draw.randint(1, 2), groups * inputs, *image), (groups * outputs, inputs, *kernel), attributes


def random_bytes(draw, *shape):
    dtype = draw.choice([np.uint8, np.int8])
    return np.random.default_rng(draw.getrandbits(32)).integers(0, 256, shape).astype(dtype)


def random_weights(draw, *shape):
    """Mostly small, as trained ones are, or of any size. Without VNNI the two take different instructions."""
    weights = random_bytes(draw, *shape)
    if draw.random() < 0.4:
        return weights
    middle = 128 if weights.dtype == np.uint8 else 0
    spread = np.random.default_rng(draw.getrandbits(32)).normal(0, 32, shape)
    return (spread.clip(-128, 127) + middle).astype(weights.dtype)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_convolution(seed):
    x, weights, attributes = random_convolution(random.Random(seed))
    operands = [rand(*x), rand(*weights) / weights[1], rand(weights[0])]
    agrees(*node_model("Conv", operands, constant=[1, 2], **attributes))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_integer_convolution_is_exact(seed):
    draw = random.Random(seed)
    x, weights, attributes = random_convolution(draw)
    x = random_bytes(draw, *x)
    weights = random_weights(draw, *weights)
    zeros = [np.array(draw.choice([0, 77, 128])).astype(one.dtype) for one in (x, weights)]
    model, feed = node_model("ConvInteger", [x, weights, *zeros], constant=[1, 3], **attributes)
    # These sums are exact in float32, which the CPU provider's integer kernels are not on every processor.
    floats = [f32(x) - f32(zeros[0]), f32(weights) - f32(zeros[1])]
    reference, floats = node_model("Conv", floats, **attributes)
    (want,) = cpu_session(reference).run(None, floats)
    np.testing.assert_array_equal(mlx_session(model, "cpu").run(None, feed)[0], want)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_integer_product_is_exact(seed):
    draw = random.Random(seed)
    rows = draw.choice([1, 2, 5, 49, 401])
    depth = draw.choice([1, 7, 64, 1030])
    columns = draw.choice([1, 16, 33, 100])
    a = random_bytes(draw, rows, depth)
    b = random_weights(draw, depth, columns)
    a_zero = random_bytes(draw, draw.choice([1, rows])).view(a.dtype)
    b_zero = random_bytes(draw, draw.choice([1, columns])).view(b.dtype)
    model, feed = node_model("MatMulInteger", [a, b, a_zero, b_zero], constant=[1, 3])
    want = (a.astype(int) - a_zero[:, None]) @ (b.astype(int) - b_zero)
    np.testing.assert_array_equal(mlx_session(model, "cpu").run(None, feed)[0], want)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 7, 401])
@pytest.mark.parametrize(("depth", "columns"), [(2, 16), (301, 47), (64, 259)])
def test_products_with_packed_weights(rows, depth, columns, dtype):
    a = rand(rows, depth, dtype=dtype)
    b = (rand(depth, columns) / depth).astype(dtype)
    c = rand(columns, dtype=dtype)
    tolerance = 1e-5 if dtype == np.float32 else 2e-3
    for op, operands, attributes, want in [
        ("MatMul", [np.stack([a, -a]), b], {}, f32([a, -a]) @ f32(b)),
        ("Gemm", [a, b.T.copy(), c], {"transB": 1, "alpha": 0.5, "beta": -2.0}, f32(a) @ f32(b) / 2 - 2 * c),
    ]:
        model, feed = node_model(op, operands, constant=[1], **attributes)
        assert_close(mlx_session(model, "cpu").run(None, feed), [want.astype(dtype)], tolerance)


@pytest.mark.parametrize("value", [0.5, np.inf, np.nan])
@pytest.mark.parametrize(("channels", "outputs", "image"), [(32, 24, (21, 24)), (64, 70, (7, 7))])
def test_winograd_ends_in_a_formula_and_keeps_an_infinity_to_its_windows(channels, outputs, image, value):
    graph = """g (float[] x, float[] skip) => (y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w, b) s = Add(c, skip) y = LeakyRelu(s)
    }"""
    x = rand(2, channels, *image)
    x[1, 3, 4, 4] = value
    model = parse(graph, w=rand(outputs, channels, 3, 3) / channels, b=rand(outputs))
    agrees(model, {"x": x, "skip": rand(2, outputs, *image)})


@pytest.mark.parametrize("seed", range(60))
def test_a_random_formula_with_shared_values(seed):
    """Values have several readers, some are outputs too, and operands broadcast in every way."""
    draw = random.Random(seed)
    rows = draw.choice([1, 5, 100])
    columns = draw.choice([16, 31, 64, 100])
    feed = {
        "x": rand(rows, 9),
        "whole": rand(rows, columns, seed=1),
        "row": rand(columns),
        "column": rand(rows, 1),
        "turned": rand(columns, rows),
    }
    lines = ["v0 = MatMul(x, w)", "v1 = MatMul(x, w2)", "v2 = Transpose(turned)"]
    for index in range(3, draw.choice([5, 12, 60])):
        a = f"v{draw.randint(max(index - 3, 0), index - 1)}"
        b = draw.choice([f"v{draw.randrange(index)}", "whole", "row", "column", "half"])
        calls = [
            f"{draw.choice(['Add', 'Sub', 'Max', 'Min'])}({a}, {b})",
            f"{draw.choice(['Tanh', 'Relu', 'Neg', 'HardSigmoid', 'Softsign', 'Sin'])}({a})",
            f"Mul({a}, half)",
        ]
        lines.append(f"v{index} = {draw.choice(calls)}")
    outputs = sorted({f"v{len(lines) - 1}", f"v{draw.randrange(len(lines))}"})
    inputs = ", ".join(f"float[] {name}" for name in feed)
    weights = {"w": rand(9, columns) / 3, "w2": rand(9, columns, seed=1) / 3, "half": f32(0.5)}
    agrees(parse(f"g ({inputs}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}", **weights), feed)


@pytest.mark.parametrize(("to", "dtype"), [(10, np.float16), (2, np.uint8), (3, np.int8), (9, bool)])
def test_a_cast_in_the_middle_of_a_formula_still_rounds(to, dtype):
    graph = f"g (float[] x) => (y) {{ a = Abs(x) b = Cast<to = {to}>(a) c = Cast<to = 1>(b) y = Sub(c, x) }}"
    x = np.append(rand(999) * 20, f32(0))
    (got,) = mlx_session(parse(graph), "cpu", UNOPTIMIZED).run(None, {"x": x})
    np.testing.assert_array_equal(got, f32(np.abs(x).astype(dtype)) - x)


@pytest.mark.skipif(BACKEND != "cpu", reason="a GPU's allocator rounds its buffers up")
def test_a_product_and_its_formula_take_one_buffer_and_the_weights_are_held_once():
    weights, peak = measured("""
        graph = "g (float[] x) => (y) { p = MatMul(x, w) s = Sigmoid(p) t = Tanh(p) y = Sub(s, t) }"
        session = mlx_session(parse(graph, w=rand(256, 1024)), "cpu")
        weights = ort_mlx.memory_stats()["active_bytes"]
        ort_mlx.reset_peak_memory()
        session.run(None, {"x": rand(512, 256)})
        print(json.dumps([weights, ort_mlx.memory_stats()["peak_bytes"] - weights]))
    """)
    assert weights < 1.01 * 256 * 1024 * 4
    assert peak < 1.01 * 512 * 1024 * 4


@pytest.mark.parametrize("per_output", [False, True])
@pytest.mark.parametrize("codes", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("call", "x", "weights"),
    [
        ("Conv<pads = [1, 1, 1, 1], group = 2>(a, b, bias)", (2, 24, 9, 8), (34, 12, 3, 3)),
        ("Gemm<transB = 1>(a, b, bias)", (7, 50), (34, 50)),
    ],
)
def test_a_layer_between_dequantizers_multiplies_integers(call, x, weights, codes, per_output, tmp_path):
    graph = f"""g (float[] x) => (y) {{
        q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        b = DequantizeLinear<axis = 0>(w, w_scale, w_zero)
        y = {call}
    }}"""
    w_scale = np.abs(rand(34)) / 500 + f32(1e-3) if per_output else f32(2e-3)
    constants = {
        "scale": f32(0.03),
        "zero": np.array(100, codes),
        "w": np.random.default_rng(0).integers(-128, 128, weights).astype(np.int8),
        "w_scale": w_scale,
        "w_zero": np.full(w_scale.shape, 3, np.int8),
        "bias": rand(34),
    }
    model = parse(graph, **constants)
    feed = {"x": rand(*x)}
    trace = tmp_path / "trace.json"
    got = mlx_session(model, "cpu", UNOPTIMIZED, trace=str(trace)).run(None, feed)
    assert_close(got, mlx_session(model, "cpu_as_gpu", UNOPTIMIZED).run(None, feed), 1e-4)
    (partition,) = (event["args"] for event in json.loads(trace.read_bytes()) if event["name"] == "partition")
    # Only the quantizer and the layer are left, so nothing was dequantized.
    assert partition["steps"] == 2


def rounded_in_blocks(x, block):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    scales = np.abs(padded).max(-1, keepdims=True) / f32(127)
    return (np.rint(padded * (1 / scales)) * scales).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(("rows", "depth", "block"), [(1, 256, 32), (3, 300, 16), (53, 384, 128)])
@pytest.mark.parametrize("bits", [4, 8])
def test_accuracy_level_4_rounds_each_block_of_a_row_to_8_bits(bits, rows, depth, block, has_zero_points):
    rng = np.random.default_rng(0)
    outputs = 259
    blocks = -(-depth // block)
    weights = [
        rng.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8),
        rand(outputs, blocks) / 500,
    ]
    if has_zero_points:
        weights.append(rng.integers(0, 256, (outputs, -(-blocks * bits // 8)), np.uint8))
    x = rand(rows, depth)

    def product(x, level, run):
        sizes = {"K": depth, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": level}
        constant = range(1, 1 + len(weights))
        model, feed = node_model(
            "MatMulNBits", [x, *weights], domain="com.microsoft", constant=constant, **sizes
        )
        return run(model).run(None, feed)

    def on_mlx(model):
        return mlx_session(model, "cpu")

    assert_close(product(x, 4, on_mlx), product(rounded_in_blocks(x, block), 0, cpu_session), 1e-4)
    assert_close(product(x, 0, on_mlx), product(x, 0, cpu_session), 1e-4)
    x[0, 5] = np.nan
    assert np.isnan(product(x, 4, on_mlx)[0][0]).all()


@pytest.mark.skipif(BACKEND != "cpu", reason="a GPU's allocator cannot take the caller's buffer as it is")
def test_a_large_output_is_computed_in_place_unless_its_buffer_is_an_inputs():
    graph = "g (float[] x) => (y, z, flat) { y = MatMul(x, w) z = Add(y, x) flat = Flatten<axis = 0>(z) }"
    model = parse(graph, w=rand(200, 200) / 16)
    session = mlx_session(model, "cpu", UNOPTIMIZED)
    # The third run is a replay, whose kernels the later ones share.
    for seed in range(4):
        feed = {"x": rand(300, 200, seed=seed)}
        want = cpu_session(model).run(None, feed)
        with counting() as work:
            assert_close(session.run(None, feed), want)
        # Only one of `z` and its view is copied.
        assert work["copied_bytes"] == feed["x"].nbytes

    binding = session.io_binding()
    shared = feed["x"].copy()
    binding.bind_cpu_input("x", shared)
    binding.bind_output("y", "cpu", 0, np.float32, shared.shape, shared.ctypes.data)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    assert_close([shared, binding.get_outputs()[1].numpy()], want[:2])
