"""Inputs have names that say nothing, so only their types, shapes and uses can guide the generator."""

from argparse import Namespace

import numpy as np
import pytest

from ort_mlx.cli import inputs
from ort_mlx.cli.console import CommandError
from support.harness import cpu_session, parse, rand

PLAIN = """g (int64[B, S] a, int64[B, "P + S"] b, int64[B, S] c, float[B, P, 4] d, int64[B] e, float[3] f)
    => (float[B, "P + S", 4] grown, float[] masked, float[] angles, bool[] valid) <int64[1] one = {1}> {
    embedded = Gather(table, a)
    grown = Concat<axis = 1>(d, embedded)
    mask = Cast<to = 1>(b)
    masked = Einsum<equation = "bt,btc->bc">(mask, grown)
    row = Unsqueeze(c, one)
    positions = Cast<to = 1>(row)
    angles = MatMul(frequencies, positions)
    column = Unsqueeze(e, one)
    valid = Less(c, column)
}"""
FUSED = """g (float[B, S, 64] a, float[B, S, 32] b, float[B, 1, P, H] c, float[B, 1, P, H] d, int32[B, T] e)
    => (float[B, S, 64] y, float[B, 1, T, H] keys, float[B, 1, T, H] values)
    <int32 one = {1}, int64[1] axes = {1}> {
    count = ReduceSum<keepdims = 0>(e, axes)
    last = Sub(count, one)
    total = ReduceMax<keepdims = 0>(count)
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        a, b, b, c, d, last, total)
}"""


def plain():
    return parse(PLAIN, table=rand(7, 4), frequencies=rand(2, 1))


def generate(model, file=None, **dims):
    feed = inputs.prepare(model, Namespace(inputs=file, dim=list(dims.items())))[0]
    cpu_session(model).run(None, feed)
    return feed


def shapes(feed):
    return [array.shape for array in feed.values()]


def test_ids_masks_positions_caches_lengths_and_settings():
    feed = generate(plain())
    assert shapes(feed) == [(1, 32), (1, 32), (1, 32), (1, 0, 4), (1,), (3,)]
    assert set(feed["a"].flat) == set(range(7))
    assert (feed["b"] == 1).all() and (feed["f"] == 1).all()
    assert (feed["c"].tolist(), feed["e"].tolist()) == ([list(range(32))], [32])


def test_sizes_follow_those_asked_for():
    feed = generate(plain(), B=2, S=3, P=5)
    assert shapes(feed)[:4] == [(2, 3), (2, 8), (2, 3), (2, 5, 4)]
    assert feed["c"].tolist() == [[5, 6, 7]] * 2


def test_an_attention_operator_gives_its_caches_sizes():
    assert shapes(generate(parse(FUSED)))[2:] == [(1, 1, 0, 32), (1, 1, 0, 32), (1, 32)]
    assert shapes(generate(parse(FUSED), S=1, P=9))[2:] == [(1, 1, 9, 32), (1, 1, 9, 32), (1, 10)]


def test_an_image_fits_its_convolution():
    model = parse("g (float[?, C, H, W] a) => (float[] y) { y = Conv(a, w) }", w=rand(2, 3, 1, 1))
    assert shapes(generate(model, W=5, **{"a:0": 2})) == [(2, 3, 224, 5)]


def test_a_file_overrides_some_inputs_and_sizes_the_rest(folder):
    np.savez(file := folder / "entrées.npz", a=np.array([[1, 2], [3, 4], [5, 6]]))
    feed = generate(plain(), file)
    assert feed["a"].tolist() == [[1, 2], [3, 4], [5, 6]] and feed["b"].shape == (3, 2)
    with pytest.raises(CommandError, match="B is 4, but 3 in the file's 'a'"):
        generate(plain(), file, B=4)


def test_a_size_goes_by_the_start_of_its_name():
    model = parse("g (float[batch_size, beam] a) => (float[] y) { y = Neg(a) }")
    assert shapes(generate(model, batch=4)) == [(4, 32)]
    for name in ("b", "time"):
        with pytest.raises(CommandError, match="the model has: batch_size, beam"):
            generate(model, **{name: 4})


@pytest.mark.parametrize("declared", ["float[]", "string[2]"])
def test_what_cannot_be_generated_is_asked_for(declared):
    with pytest.raises(CommandError, match=r"input 'a' .* --inputs"):
        generate(parse(f"g ({declared} a) => ({declared} y) {{ y = Identity(a) }}"))


def test_sizes_that_are_all_named_with_a_question_mark_are_independent(folder):
    model = parse('g (float["?", "?", "?", "?"] a) => (float[] y) { y = Conv(a, w) }', w=rand(2, 3, 1, 1))
    assert shapes(generate(model, **{"a:3": 5})) == [(1, 3, 224, 5)]
    assert shapes(generate(model, **{"?": 3})) == [(3, 3, 3, 3)]
    np.savez(file := folder / "inputs.npz", a=rand(2, 3, 4, 5))
    assert shapes(generate(model, file)) == [(2, 3, 4, 5)]
