"""Shape arithmetic becomes one step on the host, and gives what its nodes give."""

import random
import re

import pytest

from support.harness import UNOPTIMIZED, assert_gives, cpu_session, i64, mlx_session, parse, rand


def arithmetic(draw):
    """A graph of scalars and vectors that follow from two shapes, with some of them as outputs."""
    constants = {"first": i64([0]), "flat": i64([-1])}
    lines = ["of_x = Shape(x)", "of_u = Shape(u)"]
    lengths = {}

    def constant(values):
        constants[f"c{len(constants)}"] = i64(values)
        return f"c{len(constants) - 1}"

    def add(call, length):
        name = f"v{len(lines)}"
        lines.append(f"{name} = {call}")
        lengths[name] = length
        return name

    def pick(fits):
        return draw.choice([name for name, length in lengths.items() if fits(length)])

    add(f"Gather(of_x, {constant(draw.randint(-3, 2))})", None)
    add(f"Gather(of_u, {constant([1, -2])})", 2)
    for _ in range(25):
        a = pick(lambda _: True)
        b = pick(lambda length, a=a: length in (None, lengths[a]))
        scalar = pick(lambda length: length is None)
        vector = pick(lambda length: length and length < 12)
        length = lengths[vector]
        match draw.randrange(8):
            case 0:
                add(f"{draw.choice(['Add', 'Sub', 'Mul'])}({a}, {b})", lengths[a])
            case 1:
                add(f"Div({a}, {constant(draw.choice([-2, 2, 3]))})", lengths[a])
            case 2:
                add(f"Squeeze({add(f'Unsqueeze({scalar}, first)', 1)}, first)", None)
            case 3:
                add(f"Concat<axis = 0>({vector}, {constant([-1])}, {vector})", 2 * length + 1)
            case 4:
                add(f"Gather({vector}, {constant(draw.randrange(-length, length))})", None)
            case 5:
                start = draw.randint(-4, 4)
                end = draw.randint(-4, 9)
                add(f"Slice({vector}, {constant([start])}, {constant([end])})", len(range(length)[start:end]))
            case 6:
                lines.append(f"same{len(lines)} = Equal({a}, {constant(draw.randint(-1, 3))})")
                add(f"Where(same{len(lines) - 1}, {b}, {a})", lengths[a])
            case 7:
                add(f"Reshape({scalar}, flat)", 1)
    outputs = ", ".join(draw.sample(sorted(lengths), 8))
    return parse(f"g (float[] x, float[] u) => ({outputs}) {{ {' '.join(lines)} }}", **constants)


@pytest.mark.parametrize("seed", range(25))
def test_any_arithmetic_gives_the_cpu_providers_answer(device, seed):
    model = arithmetic(random.Random(seed))
    session = mlx_session(model, device, UNOPTIMIZED)
    for feed in [{"x": rand(2, 0, 7), "u": rand(3, 1)}, {"x": rand(1, 2, 3, 5), "u": rand(2, 3, 9)}]:
        assert_gives(session, feed, cpu_session(model, UNOPTIMIZED).run(None, feed))


HALVED = """g (float[] x) => (y) {
    dims = Shape(x)
    rows = Gather(dims, second)
    half = Div(rows, two)
    listed = Unsqueeze(half, first)
    target = Concat<axis = 0>(rest, listed)
    y = Reshape(x, target)
}"""


def halved():
    return parse(HALVED, second=i64(1), two=i64(2), first=i64([0]), rest=i64([-1]))


def test_a_reshapes_target_is_one_step(device, capfd):
    mlx_session(halved(), device, verbose=1)
    assert re.search("compiled 2 steps, 1 on the host", capfd.readouterr().err)


def test_a_missing_axis_is_an_error_that_names_a_node(device):
    session = mlx_session(halved(), device)
    with pytest.raises(Exception, match=r'node "target".*axis 1'):
        session.run(None, {"x": rand(4)})
    assert session.run(None, {"x": rand(3, 4)})[0].shape == (6, 2)
