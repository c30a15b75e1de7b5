"""Views whose memory order differs from their logical order."""

import pytest

from support.harness import check, i64, parse, rand


@pytest.mark.parametrize("combine", ["Mul(p, q)", "Where(positive, p, q)"])
def test_columns_split_in_different_ways_still_pair_up(device, combine):
    model = f"""g (float[12, 2] a, float[4, 6] b) => (float[2, 3, 4] y) {{
        a_columns = Transpose(a)
        b_columns = Transpose(b)
        p = Reshape(a_columns, dims)
        q = Reshape(b_columns, dims)
        doubled = Add(q, q)
        positive = Greater(doubled, q)
        y = {combine}
    }}"""
    check(parse(model, dims=i64([2, 3, 4])), device, {"a": rand(12, 2), "b": rand(4, 6)})
