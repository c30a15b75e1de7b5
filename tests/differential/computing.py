"""Recipes that compute: elementwise work, reductions, products, windows and normalizations."""

import numpy as np
from onnx import helper

from differential.graph import FEEDS, require
from differential.operands import (
    FLOATS,
    NUMBERS,
    drawn,
    fixed,
    integers,
    partner,
    pick,
    resized,
    some_axes,
    some_axis,
    tensor,
    thinned,
    viewed,
)

SMOOTH = "Exp Tanh Sigmoid Erf Sin Cos Atan Softplus Softsign Elu Selu HardSigmoid Sqrt Reciprocal Asinh"


def unary(g):
    x = pick(g)
    if x.dtype.kind == "f" and g.chance(0.25):
        return g.add(g.one_of(*SMOOTH.split()), x, rounds=True)
    ops = {"b": "Not", "u": "Abs Sign BitwiseNot", "i": "Abs Neg Sign Relu BitwiseNot"}
    return g.add(g.one_of(*ops.get(x.dtype.kind, "Abs Neg Sign Relu Floor Ceil Round IsNaN").split()), x)


def binary(g):
    x = pick(g)
    ops = "Add Add Sub Mul Mul Max Min Equal Less Greater LessOrEqual GreaterOrEqual "
    ops = {"b": "And Or Xor Equal", "f": ops + "Sum PRelu"}.get(x.dtype.kind, ops + "BitwiseAnd BitwiseXor")
    return g.add(g.one_of(*ops.split()), *g.random.sample([x, partner(g, x)], 2))


def divide(g):
    x = pick(g, NUMBERS)
    op = g.one_of("Div", "Div", "Mod", "Pow")
    choices = [0, 1, 2, 3] if op == "Pow" else [1, 2, 3] if x.dtype.kind == "u" else [-3, -1, 1, 2, 4]
    other = viewed(
        g, drawn(g, thinned(g, x.shapes), lambda s: np.asarray(g.numbers.choice(choices, s), x.dtype))
    )
    if op == "Mod":
        return g.add(op, x, other, fmod=int(x.dtype.kind == "f" or g.chance(0.5)))
    return g.add(op, x, other, rounds=x.dtype.kind == "f")


def choose(g):
    x = pick(g, NUMBERS)
    if g.chance(0.7):
        return g.add("Where", partner(g, x, bool), *g.random.sample([x, partner(g, x)], 2))
    return g.add("Clip", x, *(tensor(g, x.dtype, [()] * len(FEEDS)) if g.chance(0.8) else None for _ in "ab"))


def cast(g):
    x = pick(g)
    dtype = np.dtype(g.random.choice(g.dtypes))
    if x.dtype.kind == "f" and dtype.kind == "u":
        # C leaves a negative float as an unsigned integer undefined.
        x = g.add("Abs", x)
    return g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def reduce(g):
    op = "Reduce" + g.one_of(
        *["Sum", "Sum", "Max", "Min", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
    )
    rounds = op in ("ReduceMean", "ReduceL2", "ReduceLogSumExp")
    x = pick(g, FLOATS if rounds else NUMBERS, empty=op in ("ReduceSum", "ReduceProd", "ReduceL1"))
    axes = some_axes(g, x.rank, 0)
    keep = g.one_of(0, 1)
    if op == "ReduceProd":
        x = g.add("Sign", x)
    if op != "ReduceSum" and g.opset < 18:
        return g.add(op, x, axes=axes or None, keepdims=keep, rounds=rounds)
    # The CPU provider ignores negative axes of an empty tensor.
    axes = axes if all(array.size for array in x.arrays) else [axis % x.rank for axis in axes]
    skip = int(g.chance(0.2))
    return g.add(op, x, fixed(g, axes), keepdims=keep, noop_with_empty_axes=skip, rounds=rounds)


def along_axis(g):
    op = g.one_of("CumSum", "CumSum", "ArgMax", "ArgMin", "TopK", "TopK", "Hardmax")
    x = pick(g, NUMBERS, range(1, 7), empty=op == "CumSum")
    axis = some_axis(g, x.rank)
    flag = g.one_of(0, 1)
    if op == "CumSum":
        return g.add(op, x, fixed(g, axis), reverse=flag, exclusive=g.one_of(0, 1))
    if op == "TopK":
        count = integers(g, drawn(g, x.shapes, lambda shape: [g.random.randint(0, shape[axis])]))
        return g.add(op, x, count, axis=axis, largest=flag, outputs=2)
    if op == "Hardmax":
        return g.add(op, x, axis=axis)
    return g.add(op, x, axis=axis, keepdims=flag, select_last_index=g.one_of(0, 1))


def matmul(g):
    x = pick(g, NUMBERS, range(1, 7))
    columns = g.one_of(1, 2, 3, 8)
    batches = thinned(g, [shape[:-2] for shape in x.shapes]) if g.chance(0.5) else [()] * len(FEEDS)
    pairs = list(zip(batches, x.shapes, strict=True))
    form = g.one_of("right", "right", "left", "vector", "gram")
    if form == "gram" and x.rank > 1:
        order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return g.add("MatMul", x, g.add("Transpose", x, perm=order, moves=True))
    if form == "left" and x.rank > 1:
        return g.add("MatMul", tensor(g, x.dtype, [(*batch, columns, s[-2]) for batch, s in pairs]), x)
    shapes = [s[-1:] if form == "vector" else (*batch, s[-1], columns) for batch, s in pairs]
    product = g.add("MatMul", x, tensor(g, x.dtype, shapes))
    return g.add("Add", product, partner(g, product)) if g.chance(0.4) else product


def gemm(g):
    x = pick(g, FLOATS, [2])
    columns = g.one_of(1, 2, 5)
    flip_x = g.one_of(0, 1)
    flip_w = g.one_of(0, 1)
    w = tensor(g, x.dtype, [(s[1 - flip_x], columns)[:: -1 if flip_w else 1] for s in x.shapes])
    c = [tensor(g, x.dtype, thinned(g, [(s[flip_x], columns) for s in x.shapes]))] if g.chance(0.7) else []
    alpha = g.one_of(1.0, 1.0, 0.5, -2.0)
    beta = g.one_of(1.0, 1.0, 0.0, 2.0)
    return g.add("Gemm", x, w, *c, transA=flip_x, transB=flip_w, alpha=alpha, beta=beta)


def einsum(g):
    x = pick(g, "if", range(1, 5), empty=False)
    ours = "abcd"[: x.rank]
    theirs = g.random.sample(ours + "e", g.random.randint(1, x.rank))
    other = tensor(g, x.dtype, [[(*s, 2)[(ours + "e").index(letter)] for letter in theirs] for s in x.shapes])
    letters = sorted({*ours, *theirs})
    kept = g.random.sample(letters, g.random.randint(0, len(letters)))
    return g.add("Einsum", x, other, equation=f"{ours},{''.join(theirs)}->{''.join(kept)}")


def image(g, kinds=FLOATS):
    return pick(g, kinds, [3, 4, 5], empty=False)


def window(g, x, dilates=True):
    """Attributes of a window that fits `x` in every feed."""
    least = [min(sizes) for sizes in zip(*x.shapes, strict=True)][2:]
    kernel = [g.random.randint(1, min(3, dim + 1)) for dim in least]
    pads = [g.random.randrange(size) for size in kernel * 2]
    dilations = [
        g.one_of(1, 2) if dilates and 2 * k - 1 <= dim else 1 for k, dim in zip(kernel, least, strict=True)
    ]
    require(
        all(k <= dim + a + b for k, dim, a, b in zip(kernel, least, pads, pads[len(least) :], strict=False))
    )
    strides = [g.one_of(1, 1, 2, 3) for _ in least]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations if dilates else None}
    if max(dilations) == 1 and all(map(int.__le__, strides, kernel)) and g.chance(0.25):
        return {**attributes, "auto_pad": g.one_of("SAME_UPPER", "SAME_LOWER")}
    return {**attributes, "pads": pads}


def conv(g):
    x = image(g)
    op = g.one_of("Conv", "Conv", "ConvTranspose")
    attributes = window(g, x)
    each = g.one_of(1, 2, 3)
    groups = g.one_of(*(n for n in (1, 1, 2, x.shapes[0][1]) if all(shape[1] % n == 0 for shape in x.shapes)))
    heads = [(groups * each, s[1] // groups) if op == "Conv" else (s[1], each) for s in x.shapes]
    w = tensor(g, x.dtype, [(*head, *attributes["kernel_shape"]) for head in heads])
    bias = [tensor(g, x.dtype, [(groups * each,)] * len(FEEDS))] if g.chance(0.5) else []
    return g.add(op, x, w, *bias, group=groups, **attributes)


def integer_product(g):
    x = g.add("Cast", g.add("Abs", image(g, "if")), to=2)
    zero = tensor(g, np.uint8, [()] * len(FEEDS))
    if g.chance(0.5):
        return g.add("MatMulInteger", x, tensor(g, np.uint8, [(s[-1], 3) for s in x.shapes]), zero)
    attributes = window(g, x)
    w = tensor(g, np.uint8, [(2, s[1], *attributes["kernel_shape"]) for s in x.shapes])
    return g.add("ConvInteger", x, w, zero, **attributes)


def pool(g):
    x = image(g)
    op = g.one_of("MaxPool", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
    if op.startswith("Global"):
        return g.add(op, x, rounds="Average" in op)
    attributes = window(g, x, dilates=op == "MaxPool" or g.opset >= 19)
    ceil = int("pads" in attributes and g.chance(0.3))
    if op == "MaxPool":
        return g.add(op, x, ceil_mode=ceil, outputs=g.one_of(1, 1, 2), **attributes)
    return g.add(op, x, ceil_mode=ceil, count_include_pad=g.one_of(0, 1), rounds=True, **attributes)


def resize(g):
    x = pick(g, FLOATS, [4], empty=False)
    mode = g.one_of("nearest", "linear")
    scales = fixed(g, [1, 1, g.one_of(0.5, 1, 2, 4), g.one_of(1, 2)], np.float32)
    coordinates = g.one_of("half_pixel", "asymmetric")
    return g.add(
        "Resize",
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode=coordinates,
        rounds=mode == "linear",
    )


def normalize(g):
    x = pick(g, FLOATS, range(1, 7), empty=False)
    axis = some_axis(g, x.rank)
    op = g.one_of("Softmax", "LogSoftmax", "LayerNormalization", "BatchNormalization")
    # A large epsilon keeps a variance near zero from magnifying the rounding of the mean.
    if op == "LayerNormalization":
        gain, bias = (tensor(g, x.dtype, [shape[axis:] for shape in x.shapes]) for _ in "ab")
        return g.add(op, x, gain, bias, axis=axis, epsilon=1.0, rounds=True)
    if op == "BatchNormalization":
        require(x.rank > 1)
        *parts, variance = (tensor(g, x.dtype, [shape[1:2] for shape in x.shapes]) for _ in "abcd")
        return g.add(op, x, *parts, g.add("Abs", variance), epsilon=1.0, rounds=True)
    return g.add(op, x, axis=axis, rounds=True)


def attention(g):
    q = pick(g, FLOATS, [3, 4], empty=False)
    require(q.dtype != np.float16)
    length = g.one_of(1, 3)
    k, v = (tensor(g, q.dtype, [resized(shape, -2, length) for shape in q.shapes]) for _ in "ab")
    k = g.add("Transpose", k, perm=[*range(q.rank - 2), q.rank - 1, q.rank - 2], moves=True)
    scores = g.add("Mul", g.add("MatMul", q, k), fixed(g, 0.5, q.dtype))
    scores = g.add("Add", scores, partner(g, scores)) if g.chance(0.5) else scores
    weights = g.add("Softmax", scores, axis=-1, rounds=True)
    # A weighted mean does not magnify the weights' rounding.
    return g.add("MatMul", weights, v, moves=True)


RECIPES = {
    unary: 7,
    binary: 14,
    divide: 3,
    choose: 3,
    cast: 4,
    reduce: 8,
    along_axis: 5,
    matmul: 5,
    gemm: 1,
    einsum: 1,
    conv: 5,
    integer_product: 1,
    pool: 3,
    resize: 1,
    normalize: 2,
    attention: 1,
}
