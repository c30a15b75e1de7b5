"""Operators that index or resample give the same answer whatever form their data takes."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx import helper

from support.harness import assert_close, cpu_session, f32, i64, mlx_session, node_model, rand

SHAPE = (2, 8, 6, 6)
AT = rand(2, 3, 4, 5, dtype=np.uint8).astype(np.int64) - 4

# The operator, its inputs after the data, and its attributes. Inputs in a list have the data's type.
CASES = [
    ("Gather", [i64(-2)], {"axis": 2}),
    ("GatherElements", [AT], {"axis": 1}),
    ("GatherND", [i64([[1, -3], [0, 7]])], {}),
    ("ScatterND", [i64([[1, -3], [0, 7]]), [rand(2, 6, 6)]], {}),
    ("ScatterElements", [AT, [rand(*AT.shape)]], {"axis": 3, "reduction": "add"}),
    ("Pad", [i64([0, 1, 2, -1, 1, 0, 0, 3]), [f32(2)]], {}),
    ("Pad", [i64([0, 1, 2, -1, 1, 0, 0, 3])], {"mode": "reflect"}),
    ("Tile", [i64([2, 1, 1, 3])], {}),
    ("Trilu", [], {}),
    ("DepthToSpace", [], {"blocksize": 2}),
    ("SpaceToDepth", [], {"blocksize": 3}),
    ("Compress", [np.array([1, 1, 0, 1], bool)], {"axis": 2}),
    ("Resize", [None, f32([1, 1, 1.5, 2])], {}),
    ("Resize", [None, f32([1, 1, 1.5, 0.7])], {"mode": "linear"}),
    ("Resize", [None, f32([1, 1, 0.4, 0.7])], {"mode": "cubic", "antialias": 1}),
    ("GridSample", [[rand(2, 3, 4, 2)]], {}),
    ("RoiAlign", [[f32([[0, 1, 4, 5], [2, 2, 3, 4]])], i64([1, 0])], {"output_width": 2}),
    ("MaxRoiPool", [[f32([[1, 0, 1, 4, 5]])]], {"pooled_shape": [2, 2]}),
    ("Einsum", [[rand(6, 8)]], {"equation": "nchw,wc->hn"}),
    ("Det", [], {}),
]


def rounded(x):
    return x.astype(bfloat16).astype(np.float32)


def build(op, rest, attributes):
    inputs = [rounded(rand(*SHAPE)), *(rounded(one[0]) if isinstance(one, list) else one for one in rest)]
    model, feed = node_model(op, inputs, constant=range(1, len(inputs)), **attributes)
    return model, feed, cpu_session(model).run(None, feed)


def precede(model, index, op, **attributes):
    subject = model.graph.node[-1]
    name = subject.input[index]
    subject.input[index] = f"changed{index}"
    model.graph.node.insert(0, helper.make_node(op, [name], [f"changed{index}"], **attributes))


@pytest.mark.parametrize(("op", "rest", "attributes"), CASES)
def test_channels_last_data(device, op, rest, attributes):
    model, feed, want = build(op, rest, attributes)
    precede(model, 0, "Transpose", perm=[0, 3, 1, 2])
    stored = np.ascontiguousarray(feed["in0"].transpose(0, 2, 3, 1))
    assert_close(mlx_session(model, device).run(None, {"in0": stored}), want)


@pytest.mark.parametrize(("op", "rest", "attributes"), CASES)
def test_bfloat16_data_is_rounded_once(device, op, rest, attributes):
    model, feed, want = build(op, rest, attributes)
    model.opset_import[0].version = 28
    for index in [0, *(at + 1 for at, one in enumerate(rest) if isinstance(one, list))]:
        precede(model, index, "Cast", to=onnx.TensorProto.BFLOAT16)
    model.graph.node[-1].output[0] = "narrow"
    model.graph.node.append(helper.make_node("Cast", ["narrow"], ["out0"], to=onnx.TensorProto.FLOAT))
    assert_close(mlx_session(model, device).run(None, feed), want, tolerance=2**-8)
