"""Recipes that move elements, by a rule or by index, and the shape arithmetic that steers them."""

import math

import numpy as np
from onnx import numpy_helper

from differential.graph import FEEDS, require
from differential.operands import (
    drawn,
    fixed,
    integers,
    pick,
    random_array,
    random_shapes,
    resized,
    some_axes,
    some_axis,
    tensor,
    viewed,
)


def movable(g, least=0):
    return pick(g, ranks=range(least, 7), exact=False)


def transpose(g):
    x = movable(g, 2)
    return g.add(
        "Transpose", x, perm=g.one_of(None, *[g.random.sample(range(x.rank), x.rank)] * 4), moves=True
    )


def slice_(g):
    x = movable(g, 1)
    axes = some_axes(g, x.rank)

    def bounds(shape):
        rows = []
        for axis in axes:
            dim = shape[axis]
            step = g.one_of(1, 1, 1, -1, -1, 2, -2, 3)
            low, high = sorted(g.random.randint(0, dim) for _ in range(2))
            low = g.one_of(low, low - dim, 0, -99)
            high = g.one_of(high + 1, dim, 1 << 40)
            rows.append((low, high, step) if step > 0 else (high, g.one_of(low, -(1 << 40)), step))
        return list(zip(*rows, strict=True))

    starts, ends, steps = (integers(g, part) for part in zip(*drawn(g, x.shapes, bounds), strict=True))
    return g.add("Slice", x, starts, ends, fixed(g, axes), steps, moves=True)


def split(g):
    x = movable(g, 1)
    count = g.one_of(2, 2, 3)
    axis = some_axis(g, x.rank)

    def sizes(shape):
        return np.diff([0, *sorted(g.random.randint(0, shape[axis]) for _ in range(count - 1)), shape[axis]])

    if g.chance(0.3):
        return g.add(
            "Split", x, axis=axis, num_outputs=count if g.opset >= 18 else None, outputs=count, moves=True
        )
    return g.add("Split", x, integers(g, drawn(g, x.shapes, sizes)), axis=axis, outputs=count, moves=True)


def concat(g):
    x = movable(g, 1)
    axis = some_axis(g, x.rank)
    parts = [x]
    for size in g.random.choices([None, None, 0, 1, 3], k=g.one_of(0, 1, 1, 2)):
        parts.append(
            tensor(g, x.dtype, x.shapes if size is None else [resized(s, axis, size) for s in x.shapes])
        )
    return g.add("Concat", *g.random.sample(parts, len(parts)), axis=axis, moves=True)


def reshape(g):
    x = movable(g)
    rank = g.random.randint(1, 4)

    def target(shape):
        dims = [1] * rank
        for dim in shape:
            for factor in (2, dim // 2) if dim % 2 == 0 else (dim,):
                dims[g.random.randrange(rank)] *= factor
        return resized(dims, g.random.randrange(rank), -1) if all(dims) and g.chance(0.4) else dims

    target = integers(g, drawn(g, x.shapes, target))
    return g.add("Reshape", x, target, allowzero=1 if g.opset >= 14 else None, moves=True)


def change_rank(g):
    x = movable(g)
    ones = [axis for axis in range(x.rank) if all(shape[axis] == 1 for shape in x.shapes)]
    if ones and g.chance(0.7):
        return g.add("Squeeze", x, *([fixed(g, ones[:1])] if g.chance(0.7) else []), moves=True)
    if g.chance(0.3):
        return g.add("Flatten", x, axis=g.random.randint(-x.rank, x.rank), moves=True)
    return g.add("Unsqueeze", x, fixed(g, [some_axis(g, x.rank + 1)]), moves=True)


def expand(g):
    x = movable(g)
    lead = g.one_of((), (), (1,), (2,))
    target = drawn(
        g, x.shapes, lambda s: [*lead, *(g.one_of(1, 2, 3) if d == 1 else g.one_of(1, d) for d in s)]
    )
    return g.add("Expand", x, integers(g, target), moves=True)


def tile(g):
    x = movable(g, 1)
    return g.add(
        "Tile", x, integers(g, drawn(g, x.shapes, lambda s: [g.one_of(1, 1, 2, 3) for _ in s])), moves=True
    )


def identity(g):
    return g.add(g.one_of("Identity", "Dropout"), movable(g), moves=True)


def pad(g):
    x = movable(g, 1)
    mode = g.one_of("constant", "constant", "edge", "reflect", "wrap")
    require(mode == "constant" or all(array.size for array in x.arrays))

    def widths(shape):
        # The CPU provider mixes up cropping with the other modes.
        crops = [-1] if mode == "constant" else []
        return [g.one_of(0, 0, min(1, d - 1), min(2, d - 1), *crops * (d > 2)) if d else 0 for d in shape * 2]

    fill = [tensor(g, x.dtype, [()] * len(FEEDS))] if g.chance(0.5) else []
    return g.add("Pad", x, integers(g, drawn(g, x.shapes, widths)), *fill, mode=mode, moves=True)


def rearrange(g):
    op = g.one_of("Trilu", "Trilu", "DepthToSpace", "SpaceToDepth", "ReverseSequence")
    if op == "Trilu":
        diagonal = integers(g, drawn(g, FEEDS, lambda _: g.random.randint(-2, 2)))
        return g.add(op, movable(g, 2), diagonal, upper=g.one_of(0, 1), moves=True)
    if op == "ReverseSequence":
        x = movable(g, 2)
        time = g.one_of(0, 1)
        lengths = drawn(g, x.shapes, lambda s: g.numbers.integers(min(1, s[time]), s[time] + 1, s[1 - time]))
        return g.add(op, x, integers(g, lengths), time_axis=time, batch_axis=1 - time, moves=True)
    repeats, mode = ([1, 4, 1, 1], g.one_of("DCR", "CRD")) if op == "DepthToSpace" else ([1, 1, 2, 2], None)
    x = g.add("Tile", pick(g, "f", [4], exact=False), fixed(g, repeats), moves=True)
    return g.add(op, x, blocksize=2, mode=mode, moves=True)


def indices_into(g, dim, shape):
    require(dim > 0 or 0 in shape)
    return g.numbers.integers(-dim, max(dim, 1), shape)


def gather(g):
    x = movable(g, 1)
    axis = some_axis(g, x.rank)
    shapes = random_shapes(g, g.one_of(0, 1, 1, 2))
    indices = drawn(g, list(zip(x.shapes, shapes, strict=True)), lambda s: indices_into(g, s[0][axis], s[1]))
    return g.add("Gather", x, integers(g, indices, g.one_of(np.int32, np.int64)), axis=axis, moves=True)


def gather_by_rank(g):
    x = pick(g, "iuf", range(1, 7), empty=False)
    axis = some_axis(g, x.rank)
    indices = g.add(g.one_of("ArgMax", "ArgMin"), x, axis=axis)
    return g.add(g.one_of("GatherElements", "Gather"), x, indices, axis=axis, moves=True)


def element_indices(g, x, axis, distinct):
    def draw(shape):
        dims = [g.one_of(dim, dim, min(dim, 1), dim // 2) for dim in shape]
        if not distinct:
            return indices_into(g, shape[axis], resized(dims, axis, g.one_of(1, 2, 6)))
        order = g.numbers.random(resized(dims, axis, shape[axis])).argsort(axis)
        return order.take(range(dims[axis]), axis) - g.one_of(0, shape[axis])

    return integers(g, drawn(g, x.shapes, draw), g.one_of(np.int32, np.int64))


def tuple_indices(g, x, distinct, batch=0):
    width = g.random.randint(1, x.rank - batch)

    def draw(shape):
        dims = shape[batch : batch + width]
        total = math.prod(dims)
        count = g.one_of(0, 1, 2, 3, 5)
        require(total > 0)
        flat = (
            g.numbers.permutation(total)[:count]
            if distinct
            else g.numbers.integers(0, total, (*shape[:batch], count))
        )
        return np.stack(np.unravel_index(flat, dims), -1) - np.multiply(dims, g.one_of(0, 1))

    return integers(g, drawn(g, x.shapes, draw))


def gather_elements(g):
    x = movable(g, 1)
    axis = some_axis(g, x.rank)
    return g.add("GatherElements", x, element_indices(g, x, axis, False), axis=axis, moves=True)


def gather_nd(g):
    x = movable(g, 1)
    batch = g.one_of(0, g.random.randrange(x.rank))
    return g.add("GatherND", x, tuple_indices(g, x, False, batch), batch_dims=batch, moves=True)


def scatter(g):
    x = pick(g, ranks=range(1, 7))
    reduction = g.one_of(None, None, "add", "mul", "max", "min") if g.opset >= 18 else None
    if g.chance(0.5):
        axis = some_axis(g, x.rank)
        indices = element_indices(g, x, axis, not reduction)
        return g.add(
            "ScatterElements", x, indices, tensor(g, x.dtype, indices.shapes), axis=axis, reduction=reduction
        )
    indices = tuple_indices(g, x, not reduction)
    shapes = [at[:-1] + shape[at[-1] :] for at, shape in zip(indices.shapes, x.shapes, strict=True)]
    return g.add("ScatterND", x, indices, tensor(g, x.dtype, shapes), reduction=reduction)


def select(g):
    x = pick(g, ranks=range(1, 7))
    op = g.one_of("NonZero", "Compress", "Unique", "OneHot")
    axis = some_axis(g, x.rank)
    if op == "NonZero":
        return g.add(op, x)
    if op == "Compress":
        return g.add(op, x, tensor(g, bool, [(shape[axis],) for shape in x.shapes]), axis=axis, moves=True)
    if op == "OneHot":
        values = viewed(g, [random_array(g, np.dtype(np.float32), 2) for _ in FEEDS])
        return g.add(op, g.add("Cast", x, to=7), fixed(g, g.one_of(1, 3)), values, axis=axis)
    require(all(array.size for array in x.arrays))
    return g.add(op, x, axis=g.one_of(None, axis), sorted=g.one_of(0, 1), outputs=g.one_of(1, 4))


def shape_arithmetic(g):
    x = movable(g)
    shape = g.add("Shape", x, moves=True)
    form = g.one_of("shape", "fill", "range", "halve", "merge", "like")
    if form == "shape":
        return [shape, g.add("Size", x, moves=True)]
    if form == "fill":
        value = random_array(g, np.dtype(g.random.choice(g.dtypes)), 1)
        return g.add("ConstantOfShape", shape, value=numpy_helper.from_array(value), moves=True)
    if form == "like":
        return g.add("Expand", tensor(g, x.dtype, [()] * len(FEEDS)), shape, moves=True)
    require(x.rank > 0)
    axis = some_axis(g, x.rank)
    dim = g.add("Gather", shape, fixed(g, axis if form == "range" else [axis]), moves=True)
    if form == "range":
        start, step = g.one_of((0, 1), (-1, 2), (7, -1))
        return g.add("Range", fixed(g, start), dim, fixed(g, step))
    if form == "halve":
        half = g.add(g.one_of("Div", "Mod", "Sub", "Min"), dim, fixed(g, [2]))
        return g.add("Slice", x, half, dim, fixed(g, [axis]), moves=True)
    return g.add("Reshape", x, g.add("Concat", fixed(g, [-1]), dim, axis=0, moves=True), moves=True)


RECIPES = {
    transpose: 8,
    slice_: 6,
    split: 3,
    concat: 4,
    reshape: 5,
    change_rank: 3,
    expand: 3,
    tile: 1,
    identity: 1,
    pad: 2,
    rearrange: 2,
    gather: 2,
    gather_by_rank: 1,
    gather_elements: 1,
    gather_nd: 1,
    scatter: 5,
    select: 2,
    shape_arithmetic: 5,
}
