"""What only the real device can show. Each test returns what it saw, or raises."""

import os
import platform
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort

from .. import counters, memory_stats
from . import compare, sessions
from .console import CommandError, Report
from .sessions import MLX, Edited, Feed

PAGE = 16 << 10
TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
SQUARE = "(float[64, 64] x) => (float[] y) { p = MatMul(x, x) y = Tanh(p) }"

# Between them they reach each family of MLX's kernels.
OPERATORS = {
    "arithmetic": "(float[65, 33] a, float[33] b) => (float[] y) { s = Mul(a, b) e = Erf(s) y = Add(e, a) }",
    "int64": """(float[99] a) => (int64[] y) <int64 k = {5000000011}, int64 m = {97}>
        { i = Cast<to = 7>(a) p = Mul(i, k) y = Mod(p, m) }""",
    "MatMul": "(float[3, 70, 130] a, float[130, 90] b) => (float[] y) { y = MatMul(a, b) }",
    "MatMul, float16": "(float16[1, 512] a, float16[512, 96] b) => (float16[] y) { y = MatMul(a, b) }",
    "MatMulNBits": """(float[5, 128] a, uint8[64, 4, 16] b, float[64, 4] s) => (float[] y)
        { y = com.microsoft.MatMulNBits<K = 128, N = 64, bits = 4, block_size = 32>(a, b, s) }""",
    "Conv": """(float[2, 16, 20, 20] x, float[32, 16, 3, 3] w) => (float[] y)
        { y = Conv<pads = [1, 1, 1, 1]>(x, w) }""",
    "ConvTranspose": """(float[1, 8, 50] x, float[8, 4, 4] w) => (float[] y)
        { y = ConvTranspose<strides = [2]>(x, w) }""",
    "MaxPool": """(float[1, 4, 17, 17] x) => (float[] y)
        { y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x) }""",
    "Softmax": "(float[7, 5000] x) => (float[] y) { y = Softmax(x) }",
    "LayerNormalization": "(float[9, 384] x, float[384] g) => (float[] y) { y = LayerNormalization(x, g) }",
    "ReduceMean": "(float[300, 40] x) => (float[] y) <int64[1] axes = {0}> { y = ReduceMean(x, axes) }",
    "CumSum": "(float[5, 300] x) => (float[] y) <int64 axis = {1}> { y = CumSum(x, axis) }",
    "TopK": "(float[4, 3000] x) => (float[] y, int64[] i) <int64[1] k = {5}> { y, i = TopK(x, k) }",
    "Gather": "(float[20, 33] x, int64[4, 9] i) => (float[] y) { y = Gather(x, i) }",
    "ScatterElements": """(float[20, 8] x, int64[30, 8] i, float[30, 8] u) => (float[] y)
        { y = ScatterElements<reduction = "add">(x, i, u) }""",
    "NonZero": "(float[9, 11] x) => (int64[] y) { r = Relu(x) y = NonZero(r) }",
    "DFT": "(float[2, 256, 1] x) => (float[] y) { y = DFT(x) }",
    "attention": """(float[1, 40, 256] q, float[1, 40, 256] k, float[1, 40, 256] v) => (float[] y)
        { y = com.microsoft.MultiHeadAttention<num_heads = 4>(q, k, v) }""",
}


class NotApplicable(Exception):
    """The test does not apply to this device."""


def parse(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> g {graph}')


def _sessions(graph: str, options: Mapping[str, str]) -> tuple[ort.InferenceSession, ort.InferenceSession]:
    """One that is wholly on MLX, and one on the CPU provider."""
    model = Edited(parse(graph).SerializeToString())
    session = sessions.open_mlx(model, options)
    left = sessions.placement(session)[1]
    _require(not left, f"MLX refused {', '.join(left)}")
    return session, sessions.open_reference(model)


def _require(holds: object, failure: str) -> None:
    if not holds:
        raise CommandError(failure)


def _require_close(got: Feed, want: Feed) -> None:
    for name, value in want.items():
        tolerance = HALF_TOLERANCE if value.dtype == np.float16 else TOLERANCE
        _require(
            compare.error(got[name], value) <= tolerance, f"{name}: {compare.describe(got[name], value)}"
        )


def _feed(graph: str, seed: int = 0) -> Feed:
    """For inputs of fixed shapes. Integers are below 20."""
    random = np.random.default_rng(seed)
    feed = {}
    for value in parse(graph).graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        feed[value.name] = (
            random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 20, shape)
        ).astype(dtype)
    return feed


def placed(array: Any, offset: int) -> Any:
    """A copy that starts `offset` bytes into one of Metal's pages."""
    memory = np.zeros(array.nbytes + PAGE + offset, np.uint8)
    copy = (
        memory[-memory.ctypes.data % PAGE + offset :][: array.nbytes].view(array.dtype).reshape(array.shape)
    )
    copy[...] = array
    return copy


def bind_caches(session: ort.InferenceSession, feed: Feed, caches: Feed) -> ort.IOBinding:
    """Binds each cache's buffer as an input, and as the output of its name with "new_" in front."""
    binding = session.io_binding()
    binding.bind_output("y")
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    for name, cache in caches.items():
        binding.bind_input(name, "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
        binding.bind_output(f"new_{name}", "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
    return binding


def _backend() -> str:
    return str(next(one for one in ort.get_ep_devices() if one.ep_name == MLX).ep_metadata["backend"])


def start(options: dict[str, str]) -> Report:
    """The device, and the budgets that a session leaves in force."""
    _sessions(SQUARE, options)
    device = options.get("device", os.environ.get("ONNXRUNTIME_EP_MLX_DEVICE", "auto"))
    if device == "auto":
        device = "cpu" if _backend() == "cpu" else "gpu"
    budgets = {name: value for name, value in memory_stats().items() if name.endswith("_limit_bytes")}
    return {"device": {"backend": _backend(), "device": device}, "budgets": budgets}


def borrowed_inputs(options: dict[str, str]) -> str:
    # Each step could reuse its operand's buffer, which for the first is the caller's.
    graph = "(float[512, 512] x) => (float[] y) { a = Neg(x) b = Exp(a) y = Sqrt(b) }"
    (session, reference) = _sessions(graph, options)
    feed = _feed(graph)
    offsets = (0, 64, PAGE - 16, 4)
    borrowed = 0
    for offset in offsets:
        x = placed(feed["x"], offset)
        before = counters()["copied_bytes"]
        _require_close(sessions.run(session, {"x": x}), sessions.run(reference, feed))
        _require(np.array_equal(x, feed["x"]), f"an input {offset} bytes into a page was changed")
        borrowed += counters()["copied_bytes"] - before < 2 * x.nbytes
    return f"intact at {len(offsets)} alignments, of which {borrowed} were borrowed and the rest copied"


def cache_updates(options: dict[str, str]) -> str:
    graph = """(float[1, S, 256] q, float[1, S, 128] k, float[1, S, 128] v, float[1, 2, P, 64] keys,
                float[1, 2, P, 64] values, int32[1] last, int32 total)
        => (float[] y, float[] new_keys, float[] new_values) {
            y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                q, k, v, keys, values, last, total) }"""
    (session, reference) = _sessions(graph, options)
    random = np.random.default_rng(0)
    shared = {name: placed(np.zeros((1, 2, 1024, 64), np.float32), 64) for name in ("keys", "values")}
    pasts = {name: cache[:, :, :0].copy() for name, cache in shared.items()}
    total = 0
    most_copied = 0
    for length in (5, 1, 1, 1):
        total += length
        widths = {"q": 256, "k": 128, "v": 128}
        feed: Feed = {
            name: random.standard_normal((1, length, width), np.float32) for name, width in widths.items()
        }
        feed |= {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
        binding = bind_caches(session, feed, shared)
        before = counters()["copied_bytes"]
        session.run_with_iobinding(binding)
        most_copied = max(most_copied, counters()["copied_bytes"] - before)
        want = sessions.run(reference, feed | pasts)
        got = {f"new_{name}": cache[:, :, :total] for name, cache in shared.items()}
        _require_close(got | {"y": binding.get_outputs()[0].numpy()}, want)
        pasts = {name: want[f"new_{name}"] for name in shared}
    # CUDA cannot borrow the host's memory.
    is_in_place = most_copied < shared["keys"].nbytes or _backend() == "cuda"
    _require(is_in_place, f"the results are right, but a step copied {most_copied} bytes")
    return f"4 steps match, and copied at most {most_copied} bytes for caches of {2 * shared['keys'].nbytes}"


def wired_limit(options: dict[str, str]) -> str:
    _sessions(SQUARE, options)
    if _backend() != "metal":
        raise NotApplicable("only Metal wires memory")
    if platform.mac_ver()[0].startswith("14."):
        raise NotApplicable("wired memory needs macOS 15")
    limit = 256 << 20
    feed = _feed(SQUARE)
    session, reference = _sessions(SQUARE, options | {"wired_limit_bytes": str(limit)})
    _require_close(sessions.run(session, feed), sessions.run(reference, feed))
    try:
        _sessions(SQUARE, options | {"wired_limit_bytes": str(1 << 60)})
    except CommandError:
        _require(memory_stats()["wired_limit_bytes"] == limit, "a refused limit replaced the one in force")
        _require_close(sessions.run(session, feed), sessions.run(reference, feed))
        return "256 MiB was applied, and an impossible limit refused"
    raise CommandError("an impossible limit was accepted")


def threads(options: dict[str, str]) -> str:
    pairs = [_sessions(SQUARE, options) for _ in range(2)]

    def one_run(seed: int) -> None:
        (session, reference) = pairs[seed % 2]
        feed = _feed(SQUARE, seed)
        _require_close(sessions.run(session, feed), sessions.run(reference, feed))

    with ThreadPoolExecutor(8) as pool:
        runs = len(list(pool.map(one_run, range(64))))
    return f"{runs} runs from 8 threads on 2 sessions match"


def operators(options: dict[str, str]) -> str:
    failures = []
    for name, graph in OPERATORS.items():
        try:
            session, reference = _sessions(graph, options)
            # Later runs take the compiled path.
            for seed in range(3):
                feed = _feed(graph, seed)
                _require_close(sessions.run(session, feed), sessions.run(reference, feed))
        except CommandError as error:
            failures.append(f"{name}: {error}")
    _require(not failures, "; ".join(failures))
    return f"{len(OPERATORS)} match the CPU provider"


TESTS = {
    "borrowed inputs": borrowed_inputs,
    "cache updates": cache_updates,
    "wired limit": wired_limit,
    "threads": threads,
    "operators": operators,
}
