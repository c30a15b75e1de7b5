"""Models of realistic size with random weights, for a machine that is offline."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import onnx

from support import decoding, harness, vision, zoo


def saved(name: str, make: Callable[[], onnx.ModelProto]) -> Path:
    folder: Path = zoo.cached(f"generated-{name}", lambda folder: onnx.save(make(), folder / "model.onnx"))
    return folder / "model.onnx"


def encoder(layers: int, width: int, heads: int) -> Path:
    """A BERT, with the nodes and weight names of an export from PyTorch."""
    weights = {"split": harness.i64([0, 0, heads, -1]), "merge": harness.i64([0, 0, -1])}
    weights |= {
        "one": harness.f32(1),
        "lowest": harness.f32(-1e30),
        "root": harness.f32((width / heads) ** 0.5),
    }
    weights |= {"start": harness.i64([0]), "middle": harness.i64([1, 2])}

    def weight(name: str, *shape: int, scale: float = 1) -> str:
        weights[name] = harness.rand(*shape, seed=name) * scale
        return f'"{name}"'

    def linear(y: str, x: str, name: str, inputs: int = width, outputs: int = width) -> str:
        matrix = weight(f"{name}.weight", inputs, outputs, scale=inputs**-0.5)
        return f"{y}_ = MatMul({x}, {matrix}) {y} = Add({weight(f'{name}.bias', outputs)}, {y}_)"

    def norm(y: str, a: str, b: str, name: str) -> str:
        affine = ", ".join(weight(f"{name}.LayerNorm.{part}", width) for part in ("weight", "bias"))
        return f"{y}_ = Add({a}, {b}) {y} = LayerNormalization<epsilon = 1e-12>({y}_, {affine})"

    def layer(n: int, name: str) -> str:
        projections = " ".join(
            f"""{linear(f"{part}{n}", f"x{n}", f"{name}.attention.self.{part}")}
            {part}s{n} = Reshape({part}{n}, split) {part}t{n} = Transpose<perm = {order}>({part}s{n})"""
            for part, order in {"query": [0, 2, 1, 3], "key": [0, 2, 3, 1], "value": [0, 2, 1, 3]}.items()
        )
        return f"""{projections}
            scores{n} = MatMul(queryt{n}, keyt{n}) scaled{n} = Div(scores{n}, root)
            masked{n} = Add(scaled{n}, mask) shares{n} = Softmax(masked{n})
            heads{n} = MatMul(shares{n}, valuet{n}) tokens{n} = Transpose<perm = [0, 2, 1, 3]>(heads{n})
            joined{n} = Reshape(tokens{n}, merge)
            {linear(f"mixed{n}", f"joined{n}", f"{name}.attention.output.dense")}
            {norm(f"h{n}", f"mixed{n}", f"x{n}", f"{name}.attention.output")}
            {linear(f"up{n}", f"h{n}", f"{name}.intermediate.dense", outputs=4 * width)}
            gelu{n} = Gelu(up{n})
            {linear(f"down{n}", f"gelu{n}", f"{name}.output.dense", inputs=4 * width)}
            {norm(f"x{n + 1}", f"down{n}", f"h{n}", f"{name}.output")}"""

    def table(kind: str, rows: int) -> str:
        return weight(f"embeddings.{kind}_embeddings.weight", rows, width)

    def make() -> Any:
        graph = f"""bert (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids)
            => (float[b, n, {width}] x{layers}) {{
            words = Gather({table("word", 30522)}, input_ids)
            kinds = Gather({table("token_type", 2)}, token_type_ids) both = Add(words, kinds)
            length = Shape<start = 1>(input_ids) places = Slice({table("position", 1536)}, start, length)
            {norm("x0", "both", "places", "embeddings")}
            seen = Cast<to = 1>(attention_mask) wide = Unsqueeze(seen, middle)
            hidden = Sub(one, wide) mask = Mul(hidden, lowest)
            {" ".join(layer(n, f"encoder.layer.{n}") for n in range(layers))}
        }}"""
        return harness.parse(graph, **weights)

    return saved(f"encoder-{layers}-{width}-{heads}", make)


def resnet18() -> Path:
    return saved("resnet18", vision.resnet18)


def vocoder() -> Path:
    """The upsampling network that takes most of a Piper voice's time."""
    weights: dict[str, Any] = {}
    lines: list[str] = []

    def conv(op: str, x: str, shape: tuple[int, int, int], attributes: str) -> str:
        y = f"y{len(lines)}"
        weights[f"{y}w"] = harness.rand(*shape, seed=y) / (shape[1] * shape[2]) ** 0.5
        lines.append(f"{y}a = LeakyRelu<alpha = 0.1>({x}) {y} = {op}<{attributes}>({y}a, {y}w)")
        return y

    def make() -> Any:
        x = "frames"
        for width, stride in [(128, 8), (64, 8), (32, 4)]:
            attributes = f"strides = [{stride}], pads = {[stride // 2] * 2}"
            x = conv("ConvTranspose", x, (2 * width, width, 2 * stride), attributes)
            for size, gap in [(3, 1), (3, 2), (5, 2), (5, 6), (7, 3), (7, 12)]:
                y = conv(
                    "Conv", x, (width, width, size), f"dilations = [{gap}], pads = {[size // 2 * gap] * 2}"
                )
                lines.append(f"{y}s = Add({x}, {y})")
                x = f"{y}s"
        last = conv("Conv", x, (1, 32, 7), "pads = [3, 3]")
        body = " ".join([*lines, f"sound = Tanh({last})"])
        return harness.parse(f"g (float[1, 256, n] frames) => (float[1, 1, m] sound) {{ {body} }}", **weights)

    return saved("vocoder", make)


def decoder() -> Path:
    """The tests' 4-bit decoder, at SmolLM2-135M's size."""
    tables = decoding.tables(2048, decoding.HEAD_SIZE // 2)
    sizes: dict[str, Any] = {"VOCABULARY": 49152, "WIDTH": 576, "HEADS": 9, "KEY_HEADS": 3, "INNER": 1536}
    with mock.patch.multiple(decoding, tables=lambda *_: tables, **sizes):
        return saved("decoder", lambda: decoding.small_decoder(30))
