"""The ONNX standard's own operator tests, as given, with weights, and without declared shapes.

A case counts if it has NumPy's numeric types, in tensors, sequences or optionals, and the CPU provider
passes it. It must then run wholly on MLX, unless expected_fallbacks.txt lists it; a listed case that does
run there fails too.
"""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from support.harness import DEVICES, cpu_session, eager_and_replayed, open_session, placement

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # The standard does not fix the random generator.
    UNSEEDED = re.compile("bernoulli|random|multinomial|training_dropout(?!_zero_ratio)")
    CASES = {case.name: case for case in load_model_tests(kind="node") if not UNSEEDED.search(case.name)}


def listed_fallbacks():
    lines = Path(__file__).with_name("expected_fallbacks.txt").read_text().splitlines()
    return {name: devices for name, *devices in (line.split() for line in lines if line and line[0] != "#")}


FALLBACKS = listed_fallbacks()


# A little below what the CPU provider passes, which changes with its version.
LEAST_COUNTED = 1480


def numeric(value):
    """An array, `None` for an empty optional, or a list of those. Raises `TypeError` for other types."""
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return [numeric(element) for element in value]
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "biuf":
        raise TypeError(type(array))
    return np.asarray(array)


def forms(model, feed):
    yield model, feed
    weighted = onnx.ModelProto()
    shapeless = onnx.ModelProto()
    weighted.CopyFrom(model)
    weighted.ir_version = max(model.ir_version, 4)
    names = [value.name for value in model.graph.input]
    weights = [name for name in names[1:] if isinstance(feed[name], np.ndarray)]
    weighted.graph.initializer.extend(onnx.numpy_helper.from_array(feed[name], name) for name in weights)
    del weighted.graph.input[:]
    weighted.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    yield weighted, {name: feed[name] for name in names if name not in weights}
    shapeless.CopyFrom(model)
    for value in (*shapeless.graph.input, *shapeless.graph.output, *shapeless.graph.value_info):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    yield shapeless, feed


def compare(got, want, case):
    for a, b in zip(got, want, strict=True):
        if not isinstance(b, np.ndarray):
            assert (a is None) == (b is None)
            compare(a or [], b or [], case)
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.kind == "f":
            slack = 4 * float(np.finfo(a.dtype).eps)
            np.testing.assert_allclose(
                a.astype(float), b.astype(float), max(case.rtol, slack), max(case.atol, slack, 1e-5)
            )
        else:
            np.testing.assert_array_equal(a, b)


def counted_forms(case):
    """Each form that the CPU provider passes, with its feed and its answer."""
    try:
        inputs, want = numeric(case.data_sets[0])
    except TypeError:
        return
    given = dict(zip((value.name for value in case.model.graph.input), inputs, strict=False))
    for model, feed in forms(case.model, given):
        try:
            compare(cpu_session(model).run(None, feed), want, case)
        except Exception:
            continue
        yield model, feed, want


def test_most_cases_count():
    """Otherwise a fault in the harness would skip them all, and pass."""
    assert sum(any(counted_forms(case)) for case in CASES.values()) >= LEAST_COUNTED


@pytest.mark.parametrize("name", CASES)
def test_standard_case(name):
    case = CASES[name]
    counted = False
    fell_back = {}
    for model, feed, want in counted_forms(case):
        counted = True
        for device in DEVICES:
            session = open_session(model, device=device)
            for got in eager_and_replayed(session, feed):
                compare(got, want, case)
            if left := placement(session)[1]:
                fell_back["cpu" if device == "cpu" else "gpu"] = left
    if not counted:
        pytest.skip("its types are not NumPy's, or the CPU provider does not pass it")
    tested = {"cpu" if device == "cpu" else "gpu" for device in DEVICES}
    assert fell_back.keys() == tested.intersection(FALLBACKS.get(name, [])), fell_back


def test_every_expected_fallback_is_a_case():
    assert set(FALLBACKS) <= set(CASES)
