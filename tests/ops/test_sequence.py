"""Sequences and optionals stay inside a partition, through branches and loops too."""

import random

import numpy as np
import pytest

from support.harness import (
    UNOPTIMIZED,
    assert_close,
    check,
    counting,
    cpu_session,
    i64,
    mlx_session,
    open_session,
    parse,
    placement,
    rand,
)


@pytest.mark.parametrize("new_axis", [0, 1])
@pytest.mark.parametrize(
    ("call", "lengths"),
    [
        ("<axis = -1>(x)", 0),
        ("<axis = 1, keepdims = 0>(x)", 0),
        ("<axis = 1>(x, lengths)", 3),
        ("<axis = 1>(x, lengths)", [3, 3]),
    ],
)
def test_splitting_and_joining(device, call, lengths, new_axis):
    graph = f"""g (float[] x) => (float[] y, int64 count) {{
        parts = SplitToSequence{call}
        count = SequenceLength(parts)
        y = ConcatFromSequence<axis = -1, new_axis = {new_axis}>(parts)
    }}"""
    check(parse(graph, lengths=i64(lengths)), device, {"x": rand(2, 6, 3)}, {"x": rand(1, 6, 1)})


@pytest.mark.parametrize("seed", range(10))
def test_any_edits_give_the_cpu_providers_sequence(device, seed):
    draw = random.Random(seed)
    lines = ["s0 = SequenceEmpty<dtype = 1>()"]
    positions = {}
    length = 0
    for n in range(12):
        inserts = length < 2 or draw.random() < 0.5
        positions[f"p{n}"] = i64(draw.randint(-length, length - (not inserts)))
        position = draw.choice(["", f", p{n}"])
        if inserts:
            element = f"SequenceAt(s{n}, zero)" if length and draw.random() < 0.3 else f"Pad(x, w{n})"
            positions[f"w{n}"] = i64([n, 0])
            lines += [f"e{n} = {element}", f"s{n + 1} = SequenceInsert(s{n}, e{n}{position})"]
        else:
            lines += [f"s{n + 1} = SequenceErase(s{n}{position})"]
        length += 1 if inserts else -1
    graph = f"g (float[] x) => (float[] y) {{ {' '.join(lines)} y = ConcatFromSequence<axis = 0>(s12) }}"
    check(parse(graph, zero=i64(0), **positions), device, {"x": rand(3)})


def test_a_position_out_of_range_is_an_error(device):
    graph = "g (float[] x, int64 at) => (float[] y) { s = SequenceConstruct(x, x) y = SequenceAt(s, at) }"
    session = mlx_session(parse(graph), device)
    with pytest.raises(Exception, match=r"\(SequenceAt\).*position 2 is outside \[-2, 1\]"):
        session.run(None, {"x": rand(3), "at": i64(2)})
    assert_close(session.run(None, {"x": rand(3), "at": i64(-2)}), [rand(3)])


def test_a_loop_gathers_a_sequence_and_a_branch_edits_it_without_a_read_back(device):
    graph = """g (int64 trips, bool drops, float[N] x) => (float[] y) {
        empty = SequenceEmpty<dtype = 1>()
        last, gathered = Loop(trips, "", x, empty) <
            body = step (int64 i, bool go, float[N] state, seq(float) so_far)
                => (bool go, float[N] next, seq(float) longer) {
                next = Tanh(state)
                longer = SequenceInsert(so_far, next)
            }
        >
        chosen = If(drops) <
            then_branch = a () => (seq(float) shorter) { shorter = SequenceErase(gathered) },
            else_branch = b () => (seq(float) same) { same = Identity(gathered) }
        >
        y = ConcatFromSequence<axis = 0, new_axis = 1>(chosen)
    }"""
    with counting() as work:
        check(
            parse(graph),
            device,
            *({"trips": i64(4), "drops": np.array(drops), "x": rand(5)} for drops in (True, False)),
        )
    assert work["read_backs"] == 0


def test_a_map_takes_sequences_and_tensors(device):
    graph = """g (seq(float) all, float[] shift) => (float[] y) {
        mapped = SequenceMap(all, shift) <
            body = one (float[] x, float[] by) => (float[] sum) { sum = Add(x, by) }
        >
        y = ConcatFromSequence<axis = 0>(mapped)
    }"""
    check(parse(graph), device, {"all": [rand(2, 3), rand(0, 3), rand(4, 3)], "shift": rand(3)})


OPTIONAL = """g (optional(float[N]) maybe, float[N] x) => (float[N] y) {
    is_there = OptionalHasElement(maybe)
    y = If(is_there) <
        then_branch = a () => (float[N] sum) { given = OptionalGetElement(maybe) sum = Add(given, x) },
        else_branch = b () => (float[N] alone) { alone = Neg(x) }
    >
}"""


def test_an_optional_input_may_be_there_or_not(device):
    check(parse(OPTIONAL), device, {"maybe": rand(3, seed=1), "x": rand(3)}, {"maybe": None, "x": rand(3)})


def test_the_element_of_an_empty_optional_is_an_error(device):
    model = parse("g (optional(float[N]) maybe) => (float[N] y) { y = OptionalGetElement(maybe) }")
    with pytest.raises(Exception, match=r"\(OptionalGetElement\).*no element"):
        mlx_session(model, device).run(None, {"maybe": None})


@pytest.mark.parametrize(
    ("outputs", "options", "left"),
    [
        ("seq(float) s, float[] y", {}, ["SequenceConstruct"]),
        ("float[] y", {"exclude": "SequenceAt"}, ["SequenceAt", "SequenceConstruct"]),
    ],
)
def test_a_sequence_that_is_needed_outside_is_left_to_the_cpu_provider(device, outputs, options, left):
    graph = f"""g (float[] x) => ({outputs}) {{
        a = Abs(x)
        s = SequenceConstruct(x, a)
        b = SequenceAt(s, one)
        y = Neg(b)
    }}"""
    model = parse(graph, one=i64(1))
    session = open_session(model, device=device, **options)
    assert placement(session) == (2, left)
    assert_close(session.run(["y"], {"x": rand(4)}), cpu_session(model).run(["y"], {"x": rand(4)}))


def test_the_plan_keeps_a_sequences_elements_alive_and_nothing_copies_them(device, capfd):
    graph = """g (float[N] x) => (float y) {
        a = Neg(x)
        b = Abs(x)
        s = SequenceConstruct(a, b)
        first = SequenceAt(s, zero)
        doubled = Concat<axis = 0>(first, first)
        y = ReduceMax<keepdims = 0>(doubled)
    }"""
    x = rand(1 << 18)
    session = mlx_session(parse(graph, zero=i64(0)), device, UNOPTIMIZED, verbose=1)
    with counting() as work:
        session.run(None, {"x": x})
    assert f"memory plan: peak {4 * x.nbytes} bytes" in capfd.readouterr().err
    assert work["kernels"] <= 4
