"""Random graphs from a seed, with branches and loops whose bodies are random graphs too."""

import random

import numpy as np

from differential import computing, moving
from differential.case import Case, compare
from differential.graph import FEEDS, Body, Graph, Value, graph_proto, live, require
from differential.operands import fixed, integers, pick, some_axis, tensor

COMMON = [np.float32] * 4 + [np.int64] * 2 + [np.int32]
RARE = [np.float16, np.float16, np.float64, np.int8, np.uint8, np.int16, np.uint32, np.uint64, bool, bool]


def grow(g, count):
    """Adds `count` recipes, unless too many are rejected."""
    recipes, weights = zip(*RECIPES.items(), strict=True)
    for recipe in g.random.choices(recipes, weights, k=4 * count):
        count -= g.attempt(recipe)
        if count == 0:
            return


def enter(g, repeats=False):
    require(g.depth < 2)
    body = Graph(g.random, g.opset, g.dtypes, g)
    body.repeats |= repeats
    return body


def formal(body, arrays):
    """An input of a body, as its first iteration sees it."""
    body.pool.append(Value(next(body.names), [np.asarray(array) for array in arrays]))
    return body.pool[-1]


def close(body, inputs, results):
    made = [value for node in body.nodes for value in node.outputs]
    outputs = []
    for result in results:
        is_own = result in made and result not in outputs
        outputs.append(result if is_own else body.add("Identity", result, moves=True))
    nodes, free = live(body.nodes, outputs)
    infos = [value.info(value.declared) for value in inputs], [value.info() for value in outputs]
    return Body(graph_proto(next(body.names), nodes, *infos), nodes, [v for v in free if v not in inputs])


def condition(g):
    if g.chance(0.5):
        return tensor(g, bool, [()] * len(FEEDS))
    total = g.add("ReduceSum", g.add("Cast", pick(g), to=1), keepdims=0)
    return g.add("Greater", total, fixed(g, 0.5, np.float32))


def branch(g):
    first = enter(g)
    second = enter(g)
    grow(first, g.one_of(1, 2))
    grow(second, g.one_of(1, 2))
    results = [pick(first) for _ in range(g.one_of(1, 2))]
    others = []
    for result in results:
        alike = [v for v in second.pool if v.exact and (v.dtype, v.rank) == (result.dtype, result.rank)]
        others.append(alike[-1] if alike else tensor(second, result.dtype, result.shapes))
    then = close(first, [], results)
    otherwise = close(second, [], others)
    return g.add("If", condition(g), outputs=len(results), then_branch=then, else_branch=otherwise)


def next_state(body, state):
    """Small whole numbers of the state's type and shape, which depend on the body's latest value."""
    alike = [value for value in body.pool if (value.dtype, value.shapes) == (state.dtype, state.shapes)]
    if body.chance(0.15):
        return state
    latest = body.add("Cast", alike[-1] if alike[-1] is not state else pick(body), to=1)
    if latest.shapes != state.shapes:
        latest = body.add("ReduceSum", latest, keepdims=0)
    total = body.add("Floor", body.add("Add", body.add("Cast", state, to=1), latest))
    small = body.add("Abs", body.add("Mod", total, fixed(body, 5, np.float32), fmod=1))
    return body.add("Cast", small, to=state.info().type.tensor_type.elem_type)


def loop(g):
    states = [pick(g) for _ in range(g.one_of(1, 1, 2))]
    body = enter(g, repeats=True)
    inputs = [formal(body, [np.int64(0)] * len(FEEDS)), formal(body, [True] * len(FEEDS))]
    inputs[0].declared = inputs[1].declared = "static"
    inputs += [formal(body, state.arrays) for state in states]
    grow(body, g.one_of(1, 2))
    scanned = [body.pool[-1]] if g.chance(0.5) else []
    results = [inputs[1] if g.chance(0.6) else condition(body), *(next_state(body, s) for s in inputs[2:])]
    if states[0].rank and not scanned and g.chance(0.4):
        results[1] = body.add("Concat", results[1], inputs[2], axis=0, moves=True)
    graph = close(body, inputs, results + scanned)
    # With no iteration, the shape of a scanned output is whatever shape inference happened to find.
    trips = integers(g, [g.random.randint(len(scanned), 3) for _ in FEEDS])
    going = fixed(g, True, bool) if scanned or g.chance(0.7) else condition(g)
    return g.add("Loop", trips, going, *states, outputs=len(states + scanned), body=graph)


def scan(g):
    state = pick(g)
    x = pick(g, ranks=range(1, 5), empty=False)
    body = enter(g, repeats=True)
    axis = some_axis(g, x.rank)
    backwards = g.one_of(0, 1)
    inputs = [formal(body, state.arrays), formal(body, [array.take(-backwards, axis) for array in x.arrays])]
    grow(body, g.one_of(1, 2))
    scanned = body.pool[-1]
    graph = close(body, inputs, [next_state(body, inputs[0]), scanned])
    attributes = {
        "scan_input_axes": [axis],
        "scan_input_directions": [backwards],
        "scan_output_axes": [some_axis(g, scanned.rank + 1)],
        "scan_output_directions": [g.one_of(0, 1)],
    }
    return g.add("Scan", state, x, outputs=2, body=graph, num_scan_inputs=1, **attributes)


RECIPES = moving.RECIPES | computing.RECIPES | {branch: 2, loop: 2, scan: 2}


def generate(seed):
    draws = random.Random(seed)
    dtypes = [draws.choice(COMMON), draws.choice(COMMON + RARE), draws.choice(COMMON + RARE)]
    g = Graph(draws, draws.choice([13, 17, 18, 21, 21, 23]), dtypes)
    while not g.nodes:
        grow(g, draws.randint(2, 7))
    read = {value for node in g.nodes for value in node.reads()}
    made = [value for node in g.nodes for value in node.outputs]
    outputs = [value for value in made if g.chance(0.1 if value in read else 0.9) or value is made[-1]]
    return Case(live(g.nodes, outputs)[0], outputs, g.opset)


def compare_seed(seed):
    """In the child, as the CPU provider may crash while the graph is drawn."""
    return compare(generate(seed))
