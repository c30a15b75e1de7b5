"""One operator for each of MLX's kernels, at ragged sizes, with its operands behind random views.

A GPU's kernel is chosen by sizes and strides, and goes wrong where a last group of threads is partial or
a stride is zero or negative. So the sizes straddle the tiles, and the views have every kind of stride.
"""

import random

import numpy as np
from onnx import helper, numpy_helper

from support.harness import i64, node_model, rand
from support.transformer import MS, pack, random_codes, tables

SMALL = [1, 2, 3, 5]
RAGGED = [1, 2, 3, 7, 8, 15, 17, 31, 32, 33, 63, 65, 100, 129]
LONG = [*RAGGED, 257, 1025, 4099]
VIEWS = ["plain", "reversed", "stepped", "offset", "transposed", "broadcast"]


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice([np.float32, np.float32, np.float16])

    def dims(self, *choices):
        return [self.choice(sizes) for sizes in choices]

    def floats(self, *shape, dtype=None):
        return rand(*shape, dtype=dtype or self.dtype, seed=self.random())

    def indices(self, bound, *shape):
        return np.random.default_rng(self.getrandbits(32)).integers(0, bound, shape)

    def block(self):
        """A shape with one long axis, in any place."""
        shape = self.dims(LONG, *[self.choice([SMALL, RAGGED[:8]]) for _ in range(self.randrange(3))])
        self.shuffle(shape)
        return shape


def matmul(draw):
    rows, columns = draw.dims(*[draw.choice([[1], RAGGED]) for _ in range(2)])
    terms = draw.choice(LONG)
    batch = draw.dims(*[SMALL] * draw.randrange(3))
    other_batch = draw.choice([batch, [], [1] * len(batch)])
    return "MatMul", [draw.floats(*batch, rows, terms), draw.floats(*other_batch, terms, columns)], {}


def gemm(draw):
    rows, terms, columns = draw.dims(RAGGED, LONG, RAGGED)
    addend = draw.floats(*draw.choice([[columns], [rows, columns], [rows, 1], []]))
    return "Gemm", [draw.floats(rows, terms), draw.floats(columns, terms), addend], {"transB": 1}


def conv(draw):
    rank = draw.choice([1, 2, 2, 3])
    groups, channels, outputs = draw.choice(
        [[1, *draw.dims(RAGGED[:10], RAGGED[:10])], [draw.choice([3, 16, 32]), 1, 1], [2, 16, 8], [3, 2, 5]]
    )
    window = draw.dims(*[[1, 2, 3, 3]] * rank)
    sides = draw.dims(*[[5, 8, 9, 19] if rank < 3 else [5, 6]] * rank)
    x = draw.floats(draw.choice([1, 2]), groups * channels, *sides)
    node = {
        "group": groups,
        "strides": draw.dims(*[[1, 1, 2]] * rank),
        "pads": draw.dims(*[[0, 1]] * 2 * rank),
    }
    if draw.random() < 0.25:
        return "ConvTranspose", [x, draw.floats(groups * channels, outputs, *window)], node
    node["dilations"] = draw.dims(*[[1, 1, 2]] * rank)
    return "Conv", [x, draw.floats(groups * outputs, channels, *window)], node


def pool(draw):
    x = draw.floats(*draw.dims(SMALL, RAGGED, [4, 9], [5, 17]))
    node = {"kernel_shape": draw.dims([1, 2, 3], [2, 3]), "strides": draw.dims([1, 2], [1, 2])}
    return draw.choice(["MaxPool", "AveragePool"]), [x], node


def along_an_axis(draw):
    x = draw.floats(*draw.block())
    return draw.choice(["Softmax", "LogSoftmax", "ArgMax", "ArgMin"]), [x], {"axis": draw.randrange(x.ndim)}


def norm(draw):
    x = draw.floats(*draw.dims(SMALL, SMALL, LONG[3:]))
    gain = draw.floats(x.shape[-1])
    if draw.random() < 0.5:
        return "RMSNormalization", [x, gain], {"opset": 23, "epsilon": 0.1}
    return "LayerNormalization", [x, gain, draw.floats(x.shape[-1])], {"epsilon": 0.1}


def reduce(draw):
    x = draw.floats(*draw.block())
    axes = i64(draw.sample(range(x.ndim), draw.randint(1, x.ndim)))
    op = draw.choice(["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceLogSumExp"])
    return op, [x, axes], {"constant": [1]}


def sort(draw):
    x = draw.floats(*draw.block(), dtype=np.float32)
    axis = draw.randrange(x.ndim)
    node = {"axis": axis, "largest": draw.randrange(2), "outputs": 2, "constant": [1]}
    return "TopK", [x, i64([draw.randint(1, x.shape[axis])])], node


def scan(draw):
    x = draw.floats(*draw.block(), dtype=draw.choice([np.float32, np.int64]))
    node = {"reverse": draw.randrange(2), "exclusive": draw.randrange(2), "constant": [1]}
    return "CumSum", [x, i64(draw.randrange(x.ndim))], node


def gather(draw):
    x = draw.floats(*draw.block())
    axis = draw.randrange(x.ndim)
    op = draw.choice(["Gather", "GatherElements", "GatherND"])
    if op == "GatherND":
        return op, [x, draw.indices(min(x.shape), draw.choice(RAGGED), axis + 1)], {}
    shape = draw.dims(SMALL, RAGGED[:8]) if op == "Gather" else x.shape
    return op, [x, draw.indices(x.shape[axis], *shape)], {"axis": axis}


def scatter(draw):
    x = draw.floats(*draw.block(), dtype=draw.choice([np.float32, np.int64, np.int8]))
    node = {"reduction": draw.choice(["add", "max"])}
    if draw.random() < 0.5:
        count = draw.choice(RAGGED[:8])
        updates = draw.floats(count, *x.shape[1:], dtype=x.dtype)
        return "ScatterND", [x, draw.indices(len(x), count, 1), updates], node
    axis = draw.randrange(x.ndim)
    inputs = [x, draw.indices(x.shape[axis], *x.shape), draw.floats(*x.shape, dtype=x.dtype)]
    return "ScatterElements", inputs, node | {"axis": axis}


def elementwise(draw):
    shape = draw.block()
    a = draw.floats(*shape)
    b = draw.floats(*shape)
    return draw.choice(
        [
            ("Add", [a, b], {}),
            ("Erf", [a], {}),
            ("Gelu", [a], {}),
            ("PRelu", [a, b], {}),
            ("Cast", [a], {"to": 1}),
            ("Where", [a > b, a, b], {}),
            ("Concat", [a, b], {"axis": draw.randrange(a.ndim)}),
            ("Pad", [a, draw.indices(3, 2 * a.ndim)], {"constant": [1]}),
        ]
    )


def fourier(draw):
    length = draw.choice([draw.randint(2, 130), draw.randint(2, 130), draw.choice([257, 400, 2053, 4100])])
    parts, inverse, one_sided = draw.choice([(2, 0, 0), (2, 1, 0), (1, 0, 0), (1, 0, 1)])
    x = draw.floats(draw.choice(RAGGED[:7] if length < 256 else SMALL), length, parts, dtype=np.float32)
    return "DFT", [x], {"inverse": inverse, "onesided": one_sided}


def attention(draw):
    batch, key_heads, repeats, size = draw.dims([1, 2], [1, 2], [1, 3], [32, 64, 80, 128])
    queries = draw.choice([1, 1, 2, 8, 9, 33])
    keys = queries + draw.choice([0, 1, 30, 100, 1030 if queries < 9 else 64])
    inputs = [draw.floats(batch, key_heads * repeats, queries, size)]
    inputs += [draw.floats(batch, key_heads, keys, size) for _ in range(2)]
    if draw.random() < 0.5:
        inputs.append(
            draw.floats(*draw.choice([[], [batch, 1], [batch, key_heads * repeats]]), queries, keys)
        )
    return "Attention", inputs, {"opset": 23, "is_causal": int(queries == keys and draw.random() < 0.5)}


def rotary(draw):
    batch, heads, length, pairs = draw.dims(SMALL, SMALL, RAGGED[:7], [4, 20, 32])
    first = draw.indices(9, draw.choice([1, batch]), 1)
    positions = np.broadcast_to(first + np.arange(length), (batch, length)).copy()
    angles = [table.astype(draw.dtype) for table in tables(32, pairs)]
    node = {"opset": 23, "interleaved": draw.randrange(2), "constant": [1, 2, 3]}
    return "RotaryEmbedding", [draw.floats(batch, heads, length, 2 * pairs), *angles, positions], node


def quantized_matmul(draw):
    bits, block, blocks, rows, columns = draw.dims([4, 8], [32, 64, 128], SMALL, RAGGED[:11], RAGGED)
    codes = pack(random_codes(bits, columns, blocks, block), bits)
    inputs = [draw.floats(rows, blocks * block), codes, draw.floats(columns, blocks) / 2**bits]
    node = {"K": blocks * block, "N": columns, "bits": bits, "block_size": block}
    return "MatMulNBits", inputs, node | {"domain": MS, "constant": [1, 2]}


def experts(draw):
    tokens, count, width, inner = draw.dims(RAGGED, [2, 5], [32, 64, 96], [32, 64, 96])
    inputs = [draw.floats(tokens, width, dtype=np.float32), draw.floats(tokens, count, dtype=np.float32)]
    node = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "domain": MS}
    shapes = [(count, 2 * inner, width), (count, width, inner)]
    if draw.random() < 0.5:
        for shape in shapes:
            inputs += [draw.floats(*shape, dtype=np.float32) / 8, None]
        return "MoE", inputs, node
    for shape in shapes:
        scales = draw.floats(*shape[:2], shape[2] // 32, dtype=np.float32) / 40
        inputs += [pack(random_codes(4, *shape), 4), scales, None]
    return "QMoE", inputs, node | {"block_size": 32, "constant": [2, 3, 5, 6]}


def lookup(draw):
    keys = draw.sample(range(-9, 10), draw.randint(1, 17))
    node = {"keys_int64s": keys, "values_int64s": [7 * key for key in keys]}
    x = draw.floats(*draw.block(), dtype=np.int64)
    return "LabelEncoder", [x], node | {"domain": "ai.onnx.ml", "domain_opset": 2}


def recurrent(draw):
    op, gates = draw.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    steps, batch, inputs, hidden = draw.dims(SMALL, SMALL, RAGGED[:8], RAGGED[:8])
    x = draw.floats(steps, batch, inputs, dtype=np.float32)
    weights = [draw.floats(2, gates * hidden, size, dtype=np.float32) / 4 for size in (inputs, hidden)]
    return op, [x, *weights], {"hidden_size": hidden, "direction": "bidirectional"}


def moments(draw):
    """A small gain keeps the result well conditioned where a broadcast makes a channel constant."""
    x = draw.floats(*draw.dims(SMALL, RAGGED, LONG), dtype=np.float32)
    running = [draw.floats(x.shape[1], dtype=np.float32) for _ in range(2)]
    gains = [np.full(x.shape[1], 1e-3, np.float32), running[0]]
    return "BatchNormalization", [x, *gains, *running], {"training_mode": 1, "outputs": 3}


FAMILIES = [
    matmul,
    gemm,
    conv,
    pool,
    along_an_axis,
    norm,
    reduce,
    sort,
    scan,
    gather,
    scatter,
    elementwise,
    fourier,
    attention,
    rotary,
    quantized_matmul,
    experts,
    lookup,
    recurrent,
    moments,
]


def view_of(draw, array):
    """An array to feed, and the operator, constants and attributes that view it in `array`'s shape."""
    kind = draw.choice(VIEWS) if array.ndim else "plain"
    axis = draw.randrange(max(array.ndim, 1))
    if kind == "reversed":
        return array, "Slice", [[-1], [-(2**31)], [axis], [-1]], {}
    if kind == "stepped":
        return np.repeat(array, 2, axis), "Slice", [[0], [2**31], [axis], [2]], {}
    if kind == "offset":
        longer = np.concatenate([array.take([-1], axis), array], axis)
        return longer, "Slice", [[1], [2**31], [axis]], {}
    if kind == "transposed":
        order = draw.sample(range(array.ndim), array.ndim)
        return array.transpose(order).copy(), "Transpose", [], {"perm": np.argsort(order).tolist()}
    if kind == "broadcast":
        repeated = draw.sample(range(array.ndim), draw.randint(1, array.ndim))
        first = tuple(slice(1 if axis in repeated else None) for axis in range(array.ndim))
        return array[first].copy(), "Expand", [array.shape], {}
    return array, "Identity", [], {}


def draw_case(family, seed):
    """A model and its feed."""
    draw = Draw(f"{family.__name__} {seed}")
    op, inputs, node = family(draw)
    model, feed = node_model(op, inputs, **node)
    subject = model.graph.node[0]
    for name, array in list(feed.items()):
        # Experts with equal scores would be an arbitrary choice.
        if family is experts and name == "in1":
            continue
        feed[name], view, constants, attributes = view_of(draw, array)
        names = [f"{name}_{index}" for index in range(len(constants))]
        model.graph.initializer.extend(map(numpy_helper.from_array, map(i64, constants), names))
        subject.input[list(subject.input).index(name)] = f"{name}_view"
        model.graph.node.insert(0, helper.make_node(view, [name, *names], [f"{name}_view"], **attributes))
    if subject.domain == MS:
        element_type = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
        model.graph.output[0].type.tensor_type.elem_type = element_type
    return model, feed


def slack(want):
    """Sums of many terms are as exact as their largest result is."""
    precision = 1e-2 if want.dtype == np.float16 else 2e-4
    return precision * max(1, np.abs(want.astype(float)).max(initial=0))
