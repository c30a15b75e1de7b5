"""Drawing operands: values that the graph has already, or new ones, often seen through a view."""

import numpy as np

from differential.graph import FEEDS, require

NUMBERS = "iuf"
FLOATS = "f"


def random_shapes(g, rank):
    """A shape for each feed. Some axes differ in the last."""

    def size():
        return g.random.choices([0, 1, 2, 3, 4, 5, 9, 17], [1, 8, 10, 10, 6, 3, 1, 1 if rank < 4 else 0])[0]

    first = [size() for _ in range(rank)]
    second = [size() if g.chance(0.25) else dim for dim in first]
    return [tuple(first)] * 2 + [tuple(second)]


def random_array(g, dtype, shape):
    if dtype.kind == "f":
        return (g.numbers.integers(-4, 5, shape) / 2).astype(dtype)
    low, high = {"i": (-4, 5), "u": (0, 6), "b": (0, 2)}[dtype.kind]
    return g.numbers.integers(low, high, shape).astype(dtype)


def drawn(g, arguments, draw):
    """`draw` of each feed's argument: afresh for each feed, or by chance once for equal arguments."""
    if g.chance(0.5):
        return [draw(argument) for argument in arguments]
    once = {argument: draw(argument) for argument in dict.fromkeys(arguments)}
    return [once[argument] for argument in arguments]


def viewed(g, arrays):
    """A value with these arrays, which may be a transposed, reversed or strided view of another."""
    arrays = [np.asarray(array) for array in arrays]
    rank = arrays[0].ndim
    form = g.random.random()
    if rank > 1 and form < 0.2:
        order = g.random.sample(range(rank), rank)
        source = viewed(g, [array.transpose(np.argsort(order)) for array in arrays])
        return g.add("Transpose", source, perm=order, moves=True)
    if rank > 0 and form < 0.35:
        axis = g.random.randrange(rank)
        step = g.one_of(-1, -1, -2, 2)
        source = viewed(g, [(np.flip(a, axis) if step < 0 else a).repeat(abs(step), axis) for a in arrays])
        start, end = (0, 1 << 62) if step > 0 else (-1, -(1 << 62))
        return g.add("Slice", source, *(fixed(g, [part]) for part in (start, end, axis, step)), moves=True)
    return g.given(arrays)


def fixed(g, values, dtype=np.int64):
    return g.given([np.array(values, dtype)] * len(FEEDS), constant=0.8)


def integers(g, values, dtype=np.int64):
    """Integers for each feed. Some are the result of work on the device, which costs a read-back."""
    arrays = [np.array(one, dtype) for one in values]
    if g.chance(0.1):
        same = g.add("CumSum", g.given([array[None] for array in arrays]), fixed(g, 0), moves=True)
        return g.add("Squeeze", same, fixed(g, [0]), moves=True)
    return viewed(g, arrays) if g.chance(0.25) else g.given(arrays, constant=0.7)


def tensor(g, dtype, shapes):
    """A value of this type and these shapes."""
    dtype = np.dtype(dtype)
    shapes = [tuple(shape) for shape in shapes]
    known = [value for value in g.pool if value.exact and value.dtype == dtype and value.shapes == shapes]
    if known and g.chance(0.6):
        return g.random.choice(known)
    if shapes[0] and g.chance(0.12):
        return g.add("Expand", tensor(g, dtype, thinned(g, shapes)), integers(g, shapes), moves=True)
    return viewed(g, drawn(g, shapes, lambda shape: random_array(g, dtype, shape)))


def thinned(g, shapes):
    """Shapes that broadcast to these."""
    rank = len(shapes[0])
    ones = [g.chance(0.3) for _ in range(rank)]
    first = g.one_of(0, g.random.randint(0, rank))
    return [
        tuple(1 if one else dim for one, dim in zip(ones, shape, strict=True))[first:] for shape in shapes
    ]


def partner(g, x, dtype=None):
    """A value that broadcasts with `x`."""
    if g.chance(0.15):
        rows = g.one_of(1, 2, 3)
        shapes = [(rows, *(dim if dim != 1 else 2 for dim in shape)) for shape in x.shapes]
        return tensor(g, dtype or x.dtype, thinned(g, shapes))
    return tensor(g, dtype or x.dtype, x.shapes if g.chance(0.5) else thinned(g, x.shapes))


def pick(g, kinds="biuf", ranks=range(7), exact=True, empty=True):
    """A recent value that fits, or a new one."""
    fitting = [
        value
        for value in g.pool
        if value.dtype.kind in kinds
        and value.rank in ranks
        and (value.exact or not exact)
        and (empty or all(array.size for array in value.arrays))
    ]
    if fitting and g.chance(0.93):
        return fitting[-1] if g.chance(0.55) else g.random.choice(fitting)
    dtypes = [dtype for dtype in map(np.dtype, g.dtypes) if dtype.kind in kinds]
    dtype = g.random.choice(dtypes) if dtypes else {"f": np.float32, "i": np.int32, "b": bool}[kinds[0]]
    shapes = random_shapes(g, g.random.choice([rank for rank in ranks if rank < 6][:5]))
    require(empty or all(0 not in shape for shape in shapes))
    g.pool.append(tensor(g, dtype, shapes))
    return g.pool[-1]


def some_axis(g, rank):
    """An axis, counted from either end."""
    return g.random.randrange(-rank, rank)


def some_axes(g, rank, least=1):
    return [
        axis - rank * g.one_of(0, 1) for axis in g.random.sample(range(rank), g.random.randint(least, rank))
    ]


def resized(shape, axis, size):
    return tuple(size if at == axis % len(shape) else dim for at, dim in enumerate(shape))
