"""Checks of one operator in types that the CPU provider has no kernel for."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from support.harness import FLOATS, assert_close, check_op, mlx_session, node_model, rand

SPECIALS = [0.0, -0.0, 1, -1, 0.5, -2.5, 1e-4, 20, -20, 100, -100, np.inf, -np.inf, np.nan]


def some(*shape, dtype, seed=0):
    """`rand`, and for integers also values from the type's whole range."""
    values = rand(*shape, dtype=dtype, seed=seed)
    if values.dtype.kind not in "iu":
        return values
    rng = np.random.default_rng(seed)
    info = np.iinfo(dtype)
    return np.where(rng.random(shape) < 0.5, values, rng.integers(info.min, info.max, shape, dtype, True))


def as_type(inputs, dtype):
    return [x.astype(dtype) if x is not None and x.dtype.kind not in "biu" else x for x in inputs]


def check_floats(device, op, inputs, formula, **node):
    """Checks each float type against `formula`, which gets the rounded inputs as float64."""

    def expected(dtype):
        with np.errstate(all="ignore"):
            want = formula(*as_type(as_type(inputs, dtype), np.float64))
            return as_type([np.asarray(one) for one in (want if isinstance(want, tuple) else [want])], dtype)

    for dtype in FLOATS:
        check_op(device, op, as_type(inputs, dtype), want=expected(dtype), **node)

    # NumPy has no bfloat16 to feed or fetch, so the model casts.
    model, feed = node_model(op, as_type(inputs, np.float32), **node)
    subject = model.graph.node.pop()
    for index, name in enumerate(subject.input):
        if name and feed[name].dtype == np.float32:
            subject.input[index] = f"{name}_narrow"
            cast = helper.make_node("Cast", [name], [subject.input[index]], to=TensorProto.BFLOAT16)
            model.graph.node.append(cast)
    del model.graph.output[1:]
    subject.output[0] = "narrow"
    model.graph.node.extend([subject, helper.make_node("Cast", ["narrow"], ["out0"], to=TensorProto.FLOAT)])
    want = expected(ml_dtypes.bfloat16)[0].astype(np.float32)
    assert_close(mlx_session(model, device).run(None, feed), [want], 1e-2)
