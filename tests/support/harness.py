"""Small models, and sessions that prove that they ran on MLX and gave the CPU provider's answer."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ort_mlx
from ort_mlx.cli.process import peak_resident_bytes
from support import replays

MLX = ort_mlx.ep_name()
ort_mlx.register_execution_provider_library()
BACKEND = next(device for device in ort.get_ep_devices() if device.ep_name == MLX).ep_metadata["backend"]
AVAILABLE_DEVICES = ["cpu", "cpu_as_gpu"] + (["gpu"] if BACKEND != "cpu" else [])
DEVICES = os.environ.get("ORT_MLX_TEST_DEVICES", "").replace(",", " ").split() or AVAILABLE_DEVICES

FLOATS = [np.float16, np.float32, np.float64]
INTS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
# As a session's `config`, keeps ONNX Runtime from rewriting the graph first.
UNOPTIMIZED = {}
TOLERANCE = {np.dtype(np.float16): 4e-3, np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-12}


def rand(*shape, dtype=np.float32, seed=0):
    """Normal floats or small integers, the same for the same arguments."""
    rng = np.random.default_rng(zlib.crc32(repr((shape, seed)).encode()))
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    low, high = {"i": (-9, 10), "u": (0, 10), "b": (0, 2)}[np.dtype(dtype).kind]
    return np.asarray(rng.integers(low, high, shape), dtype)


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


def tokens(batch, length):
    """A BERT encoder's feed. Each row after the first has more padding."""
    ids = np.random.default_rng([batch, length]).integers(1000, 30000, (batch, length))
    mask = (np.arange(length) < np.ceil(length / np.arange(1, batch + 1))[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": ids % 2}


def parse(graph, opset=21, **initializers):
    """A model from ONNX's text syntax."""
    imports = f'"": {opset}' + (', "com.microsoft": 1' if "com.microsoft" in graph else "")
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>{graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in initializers.items()
    )
    return model


def _load(model, options, **arguments):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    return ort.InferenceSession(source, options, enable_fallback=False, **arguments)


def _options(config):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if config is UNOPTIMIZED:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    return options


def cpu_session(model, config=None):
    return _load(model, _options(config), providers=["CPUExecutionProvider"])


def reference_outputs(model, feed):
    """The CPU provider's answer, or NumPy's for Fourier transforms, where it loses three digits."""
    if any(node.op_type == "DFT" for node in model.graph.node):
        return ReferenceEvaluator(model).run(None, feed)
    return cpu_session(model, UNOPTIMIZED).run(None, feed)


def open_session(model, config=None, **provider_options):
    """A session with the provider, wherever its nodes end up."""
    options = _options(config)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ort_mlx.append_to_session_options(options, provider_options)
    session = _load(model, options)
    replays.expect(session, provider_options)
    return session


def placement(session):
    """The number of MLX partitions, and the operators left to other providers."""
    parts = session.get_provider_graph_assignment_info()
    left = sorted(node.op_type for part in parts if part.ep_name != MLX for node in part.get_nodes())
    return sum(part.ep_name == MLX for part in parts), left


def mlx_session(model, device, config=None, **provider_options):
    """A session that is one partition on MLX, with nothing on the CPU provider."""
    session = open_session(model, config, device=device, **provider_options)
    assert placement(session) == (1, [])
    return session


def assert_close(got, want, tolerance=None):
    """Same types and shapes, equal integers, and floats within `tolerance`, absolute and relative."""
    assert len(got) == len(want)
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.kind == "f":
            slack = TOLERANCE[a.dtype] if tolerance is None else tolerance
            np.testing.assert_allclose(a.astype(np.float64), b.astype(np.float64), slack, slack)
        else:
            np.testing.assert_array_equal(a, b)


def _flipped(value):
    return np.asarray(np.flip(value)).copy() if isinstance(value, np.ndarray | np.generic) else value


def eager_and_replayed(session, feed):
    """A first run's outputs, then those of a replay, traced on other data where that is valid."""
    with counting() as work:
        eager = session.run(None, feed)
        with contextlib.suppress(ort.capi.onnxruntime_pybind11_state.Fail):
            session.run(None, {name: _flipped(value) for name, value in feed.items()})
        replayed = session.run(None, feed)
    replays.verify(session, work)
    return eager, replayed


def assert_gives(session, feed, want, tolerance=None):
    for got in eager_and_replayed(session, feed):
        assert_close(got, want, tolerance)


def check(model, device, *feeds, tolerance=None):
    """Runs the feeds in order on one MLX session, against the CPU provider."""
    session = mlx_session(model, device)
    reference = cpu_session(model)
    for feed in feeds:
        assert_gives(session, feed, reference.run(None, feed), tolerance)
    return session


def node_model(op, inputs, *, opset=21, domain="", domain_opset=1, outputs=1, constant=(), **attributes):
    """One node and its feed. Ranks are unknown, `None` leaves an input out, and `constant` lists weights."""
    names = [f"in{index}" if value is not None else "" for index, value in enumerate(inputs)]
    arrays = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    weights = [
        numpy_helper.from_array(arrays.pop(names[index]), names[index]) for index in constant if names[index]
    ]
    results = [f"out{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "subject", domain=domain, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), None)
            for name, a in arrays.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        weights,
    )
    opsets = [helper.make_opsetid("", opset)] + (
        [helper.make_opsetid(domain, domain_opset)] if domain else []
    )
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays


def in_float32(op, inputs, **node):
    """The CPU provider's answer for one node with its floats as float32, in the first input's type."""
    wide = [x.astype(np.float32) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    model, feed = node_model(op, wide, **node)
    return [y.astype(inputs[0].dtype) for y in cpu_session(model).run(None, feed)]


def check_op(device, op, inputs, *, want=None, tolerance=None, **node):
    """Checks one node, with its later inputs computed and then constant, against the CPU provider.

    `want` gives the outputs where that has no kernel. Off `cpu`, float64 must be refused instead.
    """
    model, feed = node_model(op, inputs, **node)
    want = cpu_session(model).run(None, feed) if want is None else [np.asarray(one) for one in want]
    if device != "cpu" and any(array.dtype == np.float64 for array in (*feed.values(), *want)):
        # Without a CPU kernel to fall back on, the refusal shows as a failure to load.
        with contextlib.suppress(ort.capi.onnxruntime_pybind11_state.NotImplemented):
            assert placement(open_session(model, device=device))[1]
        return
    assert_gives(mlx_session(model, device), feed, want, tolerance)
    if len(inputs) > 1 and "constant" not in node:
        model, feed = node_model(op, inputs, constant=range(1, len(inputs)), **node)
        assert_gives(mlx_session(model, device), feed, want, tolerance)


def check_rejects(device, op, good, bad, message, **node):
    """Bad inputs give an error that names the node and the cause, and the session still works."""
    model, feed = node_model(op, good, **node)
    session = mlx_session(model, device)
    want = cpu_session(model).run(None, feed)
    # The second time, the bad inputs meet whatever was compiled for the good ones.
    for _ in range(2):
        with pytest.raises(Exception, match=rf'node "subject" \({op}\).*{message}'):
            session.run(None, node_model(op, bad, **node)[1])
        assert_gives(session, feed, want)


@contextlib.contextmanager
def counting():
    """Yields a dict that, on exit, holds how far each of the provider's counters moved."""
    before = ort_mlx.counters()
    moved = {}
    yield moved
    moved.update({name: total - before[name] for name, total in ort_mlx.counters().items()})


class AtMost:
    """Equals any cost up to a bound, so that a test does not fail on an improvement."""

    def __init__(self, bound):
        self.bound = bound

    def __eq__(self, cost):
        return cost <= self.bound

    def __repr__(self):
        return f"at most {self.bound}"


def detours_in(trace):
    """The quirks that a trace's runs steered around, once for each time."""
    return [event["args"]["quirk"] for event in json.loads(trace.read_bytes()) if event["name"] == "detour"]


def in_new_process(code, env=None, timeout=300):
    """Runs Python source with this module's names imported; for process-wide state. It must exit with 0."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-c", "from support.harness import *\n" + textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def measured(code, env=None):
    """What `code` prints in a new process, as JSON."""
    return json.loads(in_new_process("import json\n" + textwrap.dedent(code), env).stdout)


def resident_bytes():
    """This process's resident memory on Linux. Reading it starts `peak_resident_bytes` afresh."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_resident_bytes()
