"""Weights that are missing or do not fit end in an error that says so, and the process carries on."""

import numpy as np
import onnx
import pytest

from support.harness import (
    assert_close,
    check,
    cpu_session,
    mlx_session,
    node_model,
    open_session,
    parse,
    rand,
)


def saved_product(folder, rows):
    model = parse("g (float[1, K] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=rand(rows, 8))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return folder / "model.onnx", folder / "weights"


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = str(value)
    path.write_bytes(model.SerializeToString())


DAMAGE = {
    "missing": lambda model, data: data.unlink(),
    "empty": lambda model, data: data.write_bytes(b""),
    "short": lambda model, data: data.write_bytes(data.read_bytes()[:-1]),
    "folder": lambda model, data: (data.unlink(), data.mkdir()),
    "late offset": lambda model, data: set_entry(model, "offset", 4),
    "huge offset": lambda model, data: set_entry(model, "offset", 2**63 - 1),
    "negative offset": lambda model, data: set_entry(model, "offset", -4),
    "short length": lambda model, data: set_entry(model, "length", 4),
    "huge length": lambda model, data: set_entry(model, "length", 2**62),
}


@pytest.mark.parametrize("rows", [4, 4096])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_external_data_fails_the_load(device, damage, rows, tmp_path):
    DAMAGE[damage](*saved_product(tmp_path, rows))
    with pytest.raises(Exception, match=r"(?i)weights|external") as raised:
        mlx_session(tmp_path / "model.onnx", device)
    assert not isinstance(raised.value, AssertionError)
    (tmp_path / "whole").mkdir()
    check(saved_product(tmp_path / "whole", rows)[0], device, {"x": rand(1, rows) / rows})


@pytest.mark.parametrize("constant", [(), (1, 2, 3)])
@pytest.mark.parametrize(
    ("codes", "scales", "zero_points", "attributes"),
    [
        ((4, 2, 15), 8, 4, {}),
        ((3, 2, 16), 8, 4, {}),
        ((4, 2, 16), 7, 4, {}),
        ((4, 2, 16), 0, 4, {}),
        ((4, 2, 16), 8, 3, {}),
        ((4, 2, 16), 8, 4, {"N": 2**31 - 1}),
        ((4, 2, 16), 8, 4, {"K": 2**31 - 1}),
        ((4, 2, 16), 8, 4, {"bits": 8}),
        ((4, 2, 16), 8, 4, {"block_size": 16}),
    ],
)
def test_quantized_weights_that_do_not_fit_name_their_node(
    device, constant, codes, scales, zero_points, attributes
):
    inputs = [rand(2, 64), rand(*codes, dtype=np.uint8), rand(scales), rand(zero_points, dtype=np.uint8)]
    attributes = {"K": 64, "N": 4, "bits": 4, "block_size": 32, **attributes}
    model, feed = node_model("MatMulNBits", inputs, domain="com.microsoft", constant=constant, **attributes)
    with pytest.raises(Exception, match=r'node "subject" \(MatMulNBits\)'):
        mlx_session(model, device).run(None, feed)


@pytest.mark.parametrize("flag", [-1, 2, 2**32])
@pytest.mark.parametrize("op", ["ReduceSum", "ArgMax"])
def test_a_flag_that_is_neither_0_nor_1_means_what_it_does_to_the_cpu_provider(device, op, flag):
    model, feed = node_model(op, [rand(2, 3)], keepdims=flag)
    assert_close(open_session(model, device=device).run(None, feed), cpu_session(model).run(None, feed))
