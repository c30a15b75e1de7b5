"""Products of one input with several constant matrices become one on a GPU, and give the same answers."""

import random

import numpy as np
import pytest

import ort_mlx
from support.harness import UNOPTIMIZED, check, counting, f32, mlx_session, parse, rand
from support.transformer import pack, random_codes

DEPTH = 64


def float_product(name, width):
    return f"{name} = MatMul(x, {name}w)", {f"{name}w": rand(DEPTH, width, seed=name) / 8}


def linear(name, width):
    line, weights = float_product(f"{name}p", width)
    return f"{line} {name} = Add({name}p, {name}b)", weights | {f"{name}b": rand(width, seed=name)}


def scaled_linear(name, width):
    line, weights = linear(f"{name}q", width)
    return f"{line} {name} = Mul({name}q, half)", weights | {"half": f32(0.5)}


def gemm(name, width):
    weights = {f"{name}w": rand(width, DEPTH, seed=name) / 8, f"{name}b": rand(1, width, seed=name)}
    return f"{name} = Gemm<transB = 1, alpha = 0.5>(rows, {name}w, {name}b)", weights


def four_bit_product(name, width):
    weights = {
        f"{name}w": np.roll(pack(random_codes(4, width, 2, 32), 4), ord(name[-1])),
        f"{name}s": rand(width * 2, seed=name) / 32,
        f"{name}z": rand(width, dtype=np.uint8, seed=name) * 25,
    }
    call = f"com.microsoft.MatMulNBits<K = {DEPTH}, N = {width}, block_size = 32>"
    return f"{name} = {call}(x, {', '.join(weights)})", weights


PRODUCTS = [float_product, linear, scaled_linear, gemm, four_bit_product]


def model_of(products):
    parts = [make(f"y{n}", width) for n, (make, width) in enumerate(products)]
    outputs = ", ".join(f"float[] y{n}" for n in range(len(parts)))
    weights = {name: value for _, given in parts for name, value in given.items()}
    body = " ".join(["rows = Flatten<axis = -1>(x)", *(line for line, _ in parts)])
    return parse(f"g (float[] x) => ({outputs}) {{ {body} }}", **weights)


def kernels(model):
    session = mlx_session(model, "cpu_as_gpu", UNOPTIMIZED)
    with counting() as work:
        session.run(None, {"x": rand(1, 5, DEPTH)})
    return work["kernels"]


@pytest.mark.parametrize("make", PRODUCTS)
def test_three_products_cost_what_one_does(make):
    assert kernels(model_of([(make, 16), (make, 8), (make, 24)])) <= kernels(model_of([(make, 48)]))


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_products_gives_the_cpu_providers_answer(device, seed):
    draw = random.Random(seed)
    products = [(draw.choice(PRODUCTS), draw.choice([5, 8, 16, 40])) for _ in range(draw.randint(2, 14))]
    feeds = ({"x": rand(*rows, DEPTH)} for rows in [(2, 3), (1, 1), (37,), (0,)])
    check(model_of(products), device, *feeds, tolerance=1e-4)


def test_many_products_are_merged_only_a_few_at_a_time():
    """All the results of one product are live together."""
    assert kernels(model_of([(float_product, 8)] * 12)) == 3


def test_a_matrix_that_is_used_twice_is_held_once():
    graph = "g (float[] x, float[] u) => (a, b, c) { a = MatMul(x, w) b = MatMul(x, v) c = MatMul(u, w) }"
    weights = {"w": rand(512, 512), "v": rand(512, 512, seed=1)}
    before = ort_mlx.memory_stats()["active_bytes"]
    session = mlx_session(parse(graph, **weights), "cpu_as_gpu")
    assert ort_mlx.memory_stats()["active_bytes"] - before < 2.1 * weights["w"].nbytes
    del session


@pytest.mark.parametrize(("rows", "products"), [(1, 1), (2, 3)])
def test_many_layers_on_one_vector_are_one_product(rows, products):
    weights = {f"w{n}": rand(DEPTH, 8, seed=n) for n in range(12)}
    lines = " ".join(f"y{name} = Gemm(x, {name})" for name in weights)
    outputs = ", ".join(f"y{name}" for name in weights)
    model = parse(f"g (float[{rows}, {DEPTH}] x) => ({outputs}) {{ {lines} }}", **weights)
    feed = {"x": rand(rows, DEPTH)}
    session = check(model, "cpu_as_gpu", feed, tolerance=1e-4)
    with counting() as work:
        session.run(None, feed)
    assert work["kernels"] == products
