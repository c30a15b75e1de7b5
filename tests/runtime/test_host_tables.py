"""float64 does not split a GPU's graph where the host can compute it without waiting for the device."""

import numpy as np
import pytest

from support.harness import (
    UNOPTIMIZED,
    assert_close,
    counting,
    cpu_session,
    i64,
    mlx_session,
    open_session,
    parse,
    placement,
    rand,
)

TABLE = """
    dims = Shape(x)
    length = Gather(dims, zero)
    steps = Range(zero, length, one)
    wide = Cast<to = 11>(steps)
    column = Unsqueeze(wide, second)
    angles = Mul(column, rates)
    sines = Sin(angles)
    table = Cast<to = 1>(sines)"""

# float32 would lose these angles.
CONSTANTS = {"zero": i64(0), "one": i64(1), "second": i64([1]), "rates": 1e6 + np.linspace(0, 1, 300)}


def agrees_without_waiting(session, model, *feeds):
    for feed in feeds * 3:
        with counting() as work:
            got = session.run(None, feed)
        assert_close(got, cpu_session(model).run(None, feed), 1e-6)
        assert work["read_backs"] == 0


def test_a_table_from_a_shape(device):
    model = parse(
        f"g (float[T, 300] u) => (y, sines) {{ x = Relu(u) {TABLE} y = Add(x, table) }}", **CONSTANTS
    )
    agrees_without_waiting(
        mlx_session(model, device), model, *({"u": rand(rows, 300)} for rows in (0, 1, 400))
    )


def test_a_table_in_a_branch(device):
    graph = f"""g (float[T, 300] x, bool adds) => (float[T, 300] y) {{
        y = If(adds) <
            then_branch = a () => (float[T, 300] sum) {{ {TABLE} sum = Add(x, table) }},
            else_branch = b () => (float[T, 300] same) {{ same = Neg(x) }}
        >
    }}"""
    model = parse(graph, **CONSTANTS)
    agrees_without_waiting(mlx_session(model, device), model, {"x": rand(3, 300), "adds": np.array(True)})


@pytest.mark.parametrize("dims", ["", "[1]"])
def test_a_scalar_input(device, dims):
    graph = (
        f"g (float[N] x, double{dims} t) => (y) {{ e = Exp(t) factor = Cast<to = 1>(e) y = Mul(x, factor) }}"
    )
    model = parse(graph)
    feeds = ({"x": rand(5), "t": np.full([1] if dims else [], t)} for t in (0.5, -2.0))
    agrees_without_waiting(mlx_session(model, device), model, *feeds)


def test_a_table_whose_shape_comes_from_another_partition():
    model = parse(f"g (float[T, 300] x) => (y) {{ {TABLE} y = Add(x, table) }}", **CONSTANTS)
    session = open_session(model, UNOPTIMIZED, device="cpu_as_gpu", exclude="Range")
    assert placement(session) == (2, ["Range"])
    agrees_without_waiting(session, model, {"x": rand(7, 300)})


def test_float64_work_on_data_is_still_refused():
    model = parse("g (float[N] x) => (y) { a = Cast<to = 11>(x) b = Sin(a) y = Cast<to = 1>(b) }")
    assert placement(open_session(model, device="cpu_as_gpu")) == (0, ["Cast", "Cast", "Sin"])


def test_a_failure_on_the_host_names_its_node(device):
    graph = """g (float[N] x, int64 at) => (y) {
        rate = Gather(rates, at)
        factor = Cast<to = 1>(rate)
        y = Mul(x, factor)
    }"""
    session = mlx_session(parse(graph, rates=CONSTANTS["rates"]), device)
    with pytest.raises(Exception, match=r"\(Gather\).*index 300"):
        session.run(None, {"x": rand(2), "at": i64(300)})
    assert_close(session.run(None, {"x": rand(2), "at": i64(0)}), [rand(2) * 1e6])
