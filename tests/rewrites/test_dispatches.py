"""Spellings that would cost a GPU more kernels than their job needs."""

import numpy as np
import pytest

from support.harness import (
    UNOPTIMIZED,
    assert_gives,
    check,
    counting,
    cpu_session,
    f32,
    i64,
    mlx_session,
    parse,
    rand,
)


def kernels(model, feed, device, tolerance=1e-4, **options):
    """Checks the answer on `device`, and counts the kernels that a GPU would get."""
    want = cpu_session(model, UNOPTIMIZED).run(None, feed)
    assert_gives(mlx_session(model, device, UNOPTIMIZED, **options), feed, want, tolerance)
    session = mlx_session(model, "cpu_as_gpu", UNOPTIMIZED)
    with counting() as work:
        session.run(None, feed)
    return work["kernels"]


def rotation(tables="swapped", split="half"):
    """Llama's rotary embedding as PyTorch exports it, or as ONNX Runtime then reorders it."""
    angles = {
        "swapped": "t = Transpose<perm = [0, 2, 1]>(product) angles = Concat<axis = -1>(t, t)",
        "joined": "t = Concat<axis = 1>(product, product) angles = Transpose<perm = [0, 2, 1]>(t)",
    }
    graph = f"""g (float[] x, int64[] positions) => (y) {{
        of_positions = Shape(positions)
        batch = Gather(of_positions, zero)
        target = Concat<axis = 0>(batch, one, one)
        column = Expand(frequencies, target)
        whole_row = Unsqueeze(positions, one)
        row = Cast<to = 1>(whole_row)
        product = MatMul(column, row)
        {angles[tables]}
        c = Cos(angles)
        s = Sin(angles)
        cosines = Unsqueeze(c, one)
        sines = Unsqueeze(s, one)
        dims = Shape(x)
        size = Gather(dims, last)
        half = Div(size, two)
        upper = Slice(x, {split}, end, last)
        lower = Slice(x, zero, {split}, last)
        negated = Neg(upper)
        turned = Concat<axis = -1>(negated, lower)
        a = Mul(x, cosines)
        b = Mul(turned, sines)
        y = Add(a, b)
    }}"""
    numbers = {"zero": 0, "one": 1, "two": 2, "last": 3, "four": 4, "end": 2**63 - 1}
    frequencies = f32(100.0 ** -np.linspace(0, 1, 4)).reshape(1, 4, 1)
    return parse(graph, frequencies=frequencies, **{name: i64([value]) for name, value in numbers.items()})


@pytest.mark.parametrize("form", [{}, {"tables": "joined"}, {"split": "four"}])
@pytest.mark.parametrize(
    "positions", [[[7], [2]], [[3, 4, 5]], [[0, 1, 2], [5, 6, 7]], [[1, 1, 0], [0, 1, 2]], [[-1, 0, 1]]]
)
def test_a_rotation_by_positions_needs_no_tables(device, form, positions):
    feed = {"x": rand(2, 3, len(positions[0]), 8), "positions": i64(positions)}
    assert kernels(rotation(**form), feed, device, compile="off") == 1


def test_a_rotation_of_unequal_parts_keeps_its_formula(device):
    assert kernels(rotation(split="two"), {"x": rand(1, 2, 3, 8), "positions": i64([[4, 5, 6]])}, device) > 1


@pytest.mark.parametrize(
    ("widths", "value", "most"),
    [
        ([0, 0, 2, 0, 0, 2], 0, 2),
        ([0, 0, 2, 0, 0, 2], 1, 3),
        ([1, 0, 0, 0, 0, 0], 0, 3),
        ([0, 0, -1, 0, 0, 1], 0, 3),
    ],
)
def test_a_convolution_does_its_own_padding(device, widths, value, most):
    graph = "g (float[] x) => (y) { padded = Pad(x, widths, value) y = Conv<pads = [1, 1]>(padded, w) }"
    model = parse(graph, widths=i64(widths), value=f32(value), w=rand(4, 4, 3))
    assert kernels(model, {"x": rand(2, 4, 9)}, device) <= most


def test_pointwise_convolutions_of_one_input_are_one(device):
    graph = "g (float[] x) => (y) { q = Conv(x, wq, bq) k = Conv(x, wk, bk) y = Mul(q, k) }"
    weights = {"wq": rand(8, 4, 1), "wk": rand(8, 4, 1, seed=1), "bq": rand(8), "bk": rand(8, seed=1)}
    assert kernels(parse(graph, **weights), {"x": rand(2, 4, 9)}, device) <= 4


def test_layers_that_share_their_weights_merge_their_products_too(device):
    layer = "q{n} = MatMul(x{n}, wq) k{n} = MatMul(x{n}, wk) x{m} = Add(q{n}, k{n})"
    body = " ".join(layer.format(n=n, m=n + 1) for n in range(3)).replace("Add", "Sub")
    model = parse(f"g (float[] x0) => (x3) {{ {body} }}", wq=rand(8, 8) / 4, wk=rand(8, 8, seed=1) / 4)
    assert kernels(model, {"x0": rand(5, 8)}, device) <= 6


def test_a_scale_joins_its_product(device):
    model = parse("g (float[] x) => (y) { p = MatMul(x, w) y = Div(p, eight) }", w=rand(4, 6), eight=f32(8))
    assert kernels(model, {"x": rand(2, 3, 4)}, device) == 1


GROUP_NORM = """g (float[] u) => (y) {
    x = Conv(u, w)
    grouped = Reshape(x, groups)
    normal = InstanceNormalization(grouped, gain, bias)
    dims = Shape(x)
    z = Reshape(normal, dims)
    y = Conv(z, w)
}"""


@pytest.mark.parametrize("groups", [1, 4, 16, 6])
def test_an_exported_group_norm_gives_the_cpu_providers_answer(device, groups):
    weights = {"w": rand(16, 16, 1, 1) / 4, "gain": rand(groups), "bias": rand(groups, seed=1)}
    check(
        parse(GROUP_NORM, groups=i64([0, groups, -1]), **weights),
        device,
        {"u": rand(2, 16, 3, 5)},
        tolerance=1e-4,
    )


@pytest.mark.parametrize("length", [1, 33, 1100, 40000])
def test_an_instance_norm_between_convolutions_moves_no_elements(device, length):
    graph = """g (float[] u) => (y) {
        x = Conv(u, w, shift)
        z = InstanceNormalization(x, gain, shift)
        y = Conv(z, v)
    }"""
    model = parse(graph, w=rand(19, 2, 1), v=rand(1, 19, 1), gain=rand(19), shift=rand(19, seed=1) * 4)
    assert kernels(model, {"u": rand(1, 2, length)}, device, 2e-3) <= 8


def test_indices_from_non_zero_are_checked_on_the_host(device):
    graph = (
        "g (float[] x, bool[] mask) => (y) { at = NonZero(mask) rows = Transpose(at) y = GatherND(x, rows) }"
    )
    feed = {"x": rand(20, 30), "mask": rand(20, 30, dtype=bool)}
    assert kernels(parse(graph), feed, device, compile="off") == 1
    with pytest.raises(Exception, match=r"index 2\d is outside \[-20, 19\]"):
        mlx_session(parse(graph), device).run(None, feed | {"x": rand(30, 20)})


def test_a_step_that_never_repeats_leaves_the_others_to_be_replayed():
    graph = """g (float[] x, float[] past) => (y, present) {
        a = Tanh(x)
        b = Mul(a, x)
        present = Concat<axis = 0>(past, b)
        y = ReduceSum(present)
    }"""
    model = parse(graph)
    session = mlx_session(model, "cpu_as_gpu")
    reference = cpu_session(model)
    with counting() as work:
        for length in range(1, 25):
            feed = {"x": rand(1, 4), "past": rand(length, 4)}
            np.testing.assert_allclose(session.run(["y"], feed), reference.run(["y"], feed), atol=1e-5)
    assert work["retraces"] == 1
