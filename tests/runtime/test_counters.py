"""The work handed to a GPU for each family of model, on small ones spelled as exporters spell them."""

import numpy as np
import pytest

from support.harness import assert_close, counting, cpu_session, f32, i64, mlx_session, parse, rand

WIDTH = 32
HEADS = 4
SIZE = 8


class Graph:
    """Collects nodes in ONNX's text syntax. Operands are names, or arrays that become weights."""

    def __init__(self):
        self.lines = []
        self.weights = {}

    def __call__(self, op, *operands, outputs=None):
        names = [one if isinstance(one, str) else self.weight(one) for one in operands]
        outputs = outputs or f"v{len(self.lines)}"
        self.lines.append(f"{outputs} = {op}({', '.join(names)})")
        return outputs

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def random(self, *shape):
        return rand(*shape, seed=len(self.weights)) / 6

    def model(self, inputs, outputs):
        return parse(f"g ({inputs}) => ({outputs}) {{ {chr(10).join(self.lines)} }}", 18, **self.weights)

    def linear(self, x, width=WIDTH, bias=True):
        product = self("MatMul", x, self.random(WIDTH, width))
        return self("Add", self.random(width), product) if bias else product

    def gelu(self, x):
        gate = self("Add", self("Erf", self("Div", x, f32(2**0.5))), f32(1))
        return self("Mul", self("Mul", x, gate), f32(0.5))

    def rms_norm(self, x):
        mean = self("ReduceMean", self("Pow", x, f32(2)), i64([-1]))
        return self("Mul", self.random(WIDTH), self("Div", x, self("Sqrt", self("Add", mean, f32(1e-5)))))

    def by_head(self, x, order=(0, 2, 1, 3)):
        return self(f"Transpose<perm = {list(order)}>", self("Reshape", x, i64([0, 0, -1, SIZE])))

    def merged(self, x):
        return self("Reshape", self("Transpose<perm = [0, 2, 1, 3]>", x), i64([0, 0, -1]))

    def encoder_layer(self, x, mask=None):
        h = self("LayerNormalization", x, self.random(WIDTH), self.random(WIDTH))
        q = self.by_head(self("Mul", self.linear(h), f32(SIZE**-0.5)))
        scores = self("MatMul", q, self.by_head(self.linear(h), (0, 2, 3, 1)))
        weights = self("Softmax", self("Add", scores, mask) if mask else scores)
        x = self("Add", x, self.linear(self.merged(self("MatMul", weights, self.by_head(self.linear(h))))))
        h = self("LayerNormalization", x, self.random(WIDTH), self.random(WIDTH))
        return self("Add", x, self.linear(self.gelu(self.linear(h))))

    def rotated(self, x):
        lower, upper = (self("Slice", x, i64([at]), i64([at + SIZE // 2]), i64([3])) for at in (0, SIZE // 2))
        turned = self("Concat<axis = -1>", self("Neg", upper), lower)
        return self("Add", self("Mul", x, "cos"), self("Mul", turned, "sin"))

    def repeated(self, x):
        wide = self("Expand", self("Unsqueeze", x, i64([2])), i64([1, 1, 2, 1, 1]))
        return self("Reshape", wide, i64([1, HEADS, -1, SIZE]))

    def decoder_layer(self, x, n):
        h = self.rms_norm(x)
        q, k, v = (
            self.by_head(self.linear(h, width, bias=False)) for width in (WIDTH, WIDTH // 2, WIDTH // 2)
        )
        k = self.repeated(self("Concat<axis = 2>", f"past_k{n}", self.rotated(k), outputs=f"k{n}"))
        v = self.repeated(self("Concat<axis = 2>", f"past_v{n}", v, outputs=f"values{n}"))
        keep = self("Slice", "keep", i64([0]), self("Shape<start = 2, end = 3>", k), i64([3]))
        q, k = (
            self("Mul", one, f32(0.6)) for one in (self.rotated(q), self("Transpose<perm = [0, 1, 3, 2]>", k))
        )
        weights = self(
            "Softmax", self("Add", self("MatMul", q, k), self("Where", keep, f32([0]), f32([-np.inf])))
        )
        weights = self("Where", self("IsNaN", weights), f32([0]), weights)
        x = self("Add", x, self.linear(self.merged(self("MatMul", weights, v)), bias=False))
        h = self.rms_norm(x)
        gate = self.linear(h, bias=False)
        gated = self("Mul", self("Mul", gate, self("Sigmoid", gate)), self.linear(h, bias=False))
        return self("Add", x, self.linear(gated, bias=False))


def encoder(layers):
    g = Graph()
    x = g("Gather", g.random(50, WIDTH), "ids")
    visible = g("Cast<to = 1>", g("Unsqueeze", "mask", i64([1, 2])))
    mask = g("Mul", g("Sub", f32(1), visible), f32(np.finfo(np.float32).min))
    for _ in range(layers):
        x = g.encoder_layer(x, mask)
    g("Tanh", x, outputs="y")
    feeds = [
        {"ids": np.abs(rand(2, 9, dtype=np.int64, seed=n)), "mask": np.ones((2, 9), np.int64)}
        for n in range(4)
    ]
    return g.model("int64[B, T] ids, int64[B, T] mask", "float[] y"), feeds


def convolution_network(layers):
    g = Graph()
    conv = "Conv<pads = [1, 1, 1, 1]>"
    x = g("MaxPool<kernel_shape = [2, 2], strides = [2, 2]>", g(conv, "image", g.random(4, 3, 3, 3)))
    for _ in range(layers):
        branch = g("Relu", g(conv, x, g.random(4, 4, 3, 3), g.random(4)))
        x = g("Relu", g("Add", g(conv, branch, g.random(4, 4, 3, 3), g.random(4)), x))
    g("Gemm", g("Flatten", g("GlobalAveragePool", x)), g.random(4, 10), g.random(10), outputs="y")
    return g.model("float[N, 3, H, W] image", "float[] y"), [
        {"image": rand(2, 3, 12, 10, seed=n)} for n in range(4)
    ]


def speech(layers):
    g = Graph()
    x = g.gelu(g("Conv<pads = [1, 1]>", "mel", g.random(WIDTH, 8, 3), g.random(WIDTH)))
    x = g.gelu(g("Conv<pads = [1, 1], strides = [2]>", x, g.random(WIDTH, WIDTH, 3), g.random(WIDTH)))
    x = g("Add", g("Transpose<perm = [0, 2, 1]>", x), g.random(10, WIDTH))
    for _ in range(layers):
        x = g.encoder_layer(x)
    g("LayerNormalization", x, g.random(WIDTH), outputs="y")
    return g.model("float[B, 8, T] mel", "float[] y"), [{"mel": rand(1, 8, 20, seed=n)} for n in range(4)]


def decoder(layers):
    """Its feeds are decode steps, so the cache grows from each to the next."""
    g = Graph()
    pasts = [f"past_{kind}{n}" for n in range(layers) for kind in "kv"]
    x = g("Gather", g.random(50, WIDTH), "ids")
    for n in range(layers):
        x = g.decoder_layer(x, n)
    g("MatMul", g.rms_norm(x), g.random(WIDTH, 50), outputs="y")
    inputs = "int64[] ids, bool[] keep, float[] cos, float[] sin" + "".join(
        f", float[] {name}" for name in pasts
    )
    outputs = "float[] y" + "".join(f", float[] k{n}, float[] values{n}" for n in range(layers))
    feeds = [
        {"ids": i64([[length]]), "keep": np.ones((1, 1, 1, length + 1), bool)}
        | {name: rand(1, 1, 1, SIZE, seed=(name, length)) for name in ("cos", "sin")}
        | {name: rand(1, HEADS // 2, length, SIZE, seed=name) for name in pasts}
        for length in range(3, 15)
    ]
    return g.model(inputs, outputs), feeds


@pytest.mark.parametrize(
    ("family", "layers", "kernels", "evaluations", "traces"),
    [
        # A layer: five matmuls, two norms, two sums, attention, merging its heads, and GELU. Keys and values
        # share a matmul, and the scaled queries have their own.
        (encoder, 1, 12 + 6, 1, 2),
        (encoder, 4, 4 * 12 + 6, 3, 4),
        (speech, 1, 12 + 8, 1, 1),
        (speech, 4, 4 * 12 + 8, 3, 3),
        # A block: two convolutions with their biases, two activations and a sum.
        (convolution_network, 1, 7 + 5, 1, 1),
        (convolution_network, 12, 12 * 7 + 5, 3, 3),
        # A layer: four matmuls, two norms, two rotations, two joins, attention and the gate.
        (decoder, 1, 12 + 3, 1, 0),
        (decoder, 4, 4 * 12 + 3, 5, 0),
    ],
)
def test_the_work_of_each_run(family, layers, kernels, evaluations, traces):
    model, feeds = family(layers)
    session = mlx_session(model, "cpu_as_gpu")
    reference = cpu_session(model)
    for run, feed in enumerate(feeds):
        with counting() as work:
            outputs = session.run(None, feed)
        assert_close(outputs, reference.run(None, feed), 1e-4)
        assert 0 < work["kernels"] <= kernels
        assert 0 < work["evaluations"] <= evaluations
        assert work["read_backs"] == 0
        assert work["retraces"] <= (traces if run == 1 else 0)
        assert work["copied_bytes"] <= sum(array.nbytes for array in (*feed.values(), *outputs))
