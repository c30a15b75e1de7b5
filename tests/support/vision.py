"""Vision models with random weights."""

from support.harness import parse, rand


def resnet18():
    weights = {}
    lines = []

    def conv(x, inputs, outputs, size, stride):
        name = f"c{len(lines)}"
        weights[f"{name}w"] = rand(outputs, inputs, size, size, seed=len(lines)) / (size * inputs**0.5)
        weights[f"{name}b"] = rand(outputs, seed=len(lines))
        lines.append(
            f"{name} = Conv<strides = [{stride}, {stride}], pads = {[size // 2] * 4}>({x}, {name}w, {name}b)"
        )
        return name

    def then(call):
        lines.append(f"v{len(lines)} = {call}")
        return f"v{len(lines) - 1}"

    stem = then(f"Relu({conv('image', 3, 64, 7, 2)})")
    x = then(f"MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>({stem})")
    width = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // width
        branch = conv(then(f"Relu({conv(x, width, outputs, 3, stride)})"), outputs, outputs, 3, 1)
        total = then(f"Add({branch}, {x if stride == 1 else conv(x, width, outputs, 1, stride)})")
        x = then(f"Relu({total})")
        width = outputs
    features = then(f"Flatten({then(f'GlobalAveragePool({x})')})")
    body = "\n".join([*lines, f"y = Gemm<transB = 1>({features}, w, b)"])
    return parse(
        f"g (float[N, 3, H, W] image) => (float[N, 10] y) {{ {body} }}",
        17,
        w=rand(10, 512),
        b=rand(10),
        **weights,
    )
