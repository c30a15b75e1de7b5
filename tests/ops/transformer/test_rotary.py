import numpy as np
import pytest

from support.harness import check, check_rejects, i64, parse, rand
from support.transformer import MS, check_as, each_float, tables

POSITIONS = {"counting": i64([[4, 5, 6], [0, 1, 2]]), "scattered": i64([[9, 0, 3], [1, 1, 19]])}
LAYOUTS = {
    "by head": ((2, 4, 3, 8), 4, {}),
    "merged interleaved": ((2, 3, 32), 4, {"num_heads": 4, "interleaved": 1}),
    "partial": ((2, 3, 32), 2, {"num_heads": 4, "rotary_embedding_dim": 4}),
}


@each_float
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("positions", [*POSITIONS, None])
def test_standard_rotary_embedding(device, dtype, layout, positions):
    shape, pairs, attributes = LAYOUTS[layout]
    rows = [table if positions else table[POSITIONS["scattered"]] for table in tables(20, pairs)]
    inputs = [rand(*shape), *rows, POSITIONS.get(positions)]
    check_as(device, dtype, "RotaryEmbedding", inputs, weights=[1, 2], opset=23, **attributes)


@each_float
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("positions", [*POSITIONS, "offset"])
def test_microsoft_rotary_embedding(device, dtype, layout, positions):
    shape, pairs, attributes = LAYOUTS[layout]
    inputs = [rand(*shape), POSITIONS.get(positions, i64([17])), *tables(20, pairs)]
    check_as(device, dtype, "RotaryEmbedding", inputs, weights=[2, 3], domain=MS, **attributes)


@each_float
def test_the_tables_tell_the_head_size_and_may_be_scaled(device, dtype):
    inputs = [rand(2, 3, 32), POSITIONS["counting"], *(1.2 * table for table in tables(20, 4))]
    check_as(device, dtype, "RotaryEmbedding", inputs, weights=[2, 3], domain=MS)


@pytest.mark.parametrize(("length", "positions"), [(1, [[7], [2]]), (3, [[9, 0, 3], [1, 2, 3]]), (3, [5])])
def test_positions_computed_on_the_device(device, length, positions):
    graph = f"""g (float[2, 4, n, 8] x, float[{", ".join("?" * np.ndim(positions))}] p)
        => (float[2, 4, n, 8] y) {{
        floored = Floor(p)
        ids = Cast <to = 7> (floored)
        y = com.microsoft.RotaryEmbedding(x, ids, cosines, sines)
    }}"""
    cosines, sines = tables(20, 4)
    feed = {"x": rand(2, 4, length, 8), "p": np.float32(positions)}
    session = check(parse(graph, cosines=cosines, sines=sines), device, feed)
    with pytest.raises(Exception, match="position"):
        session.run(None, {**feed, "p": feed["p"] + 20})


@pytest.mark.parametrize("bad", [[[18, 19, 20]], [[-1, 0, 1]], [[3, 2**40, 1]], [[0, 1]]], ids=str)
def test_bad_positions_are_errors(device, bad):
    good = [rand(1, 4, 3, 8), *tables(20, 4), i64([[0, 1, 2]])]
    check_rejects(device, "RotaryEmbedding", good, [*good[:3], i64(bad)], "position", opset=23)
