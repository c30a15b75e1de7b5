"""With `weights=session`, a weight that `add_initializer` replaces is the one that is used."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_mlx
from support.harness import assert_gives, f32, in_new_process, parse, placement, rand

GRAPH = """g (float[N, 32] x, bool flag) => (float[N, 32] y) {
    product = MatMul(x, w)
    shifted = Add(product, b)
    y = If(flag) <
        then_branch = a () => (float[N, 32] again) <float own = {2.0}> {
            twice = MatMul(shifted, w)
            again = Mul(twice, own)
        },
        else_branch = c () => (float[N, 32] scaled) { scaled = Mul(shifted, factor) }
    >
}"""


def session_with(path, replacements, **provider_options):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, value in replacements.items():
        options.add_initializer(name, value)
    if not provider_options:
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    ort_mlx.append_to_session_options(options, provider_options)
    session = ort.InferenceSession(path, options, enable_fallback=False)
    assert placement(session) == (1, [])
    return session


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("names", [[], ["w"], ["b", "factor"]])
def test_replaced_weights_are_used(device, tmp_path, names, is_external):
    weights = {"w": rand(32, 32), "b": rand(32), "factor": f32([3])}
    path = tmp_path / "model.onnx"
    onnx.save(parse(GRAPH, **weights), path, save_as_external_data=is_external)
    replacements = {name: ort.OrtValue.ortvalue_from_numpy(1 - weights[name]) for name in names}
    session = session_with(path, replacements, device=device, weights="session")
    for flag in (True, False):
        feed = {"x": rand(3, 32), "flag": np.array(flag)}
        assert_gives(session, feed, session_with(path, replacements).run(None, feed), 1e-3)


def test_the_switch_sets_the_option_where_a_weight_is_replaced():
    in_new_process("""
        model = parse("g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=rand(32, 32))
        ort_mlx.enable({"claim": "all"})
        options = ort.SessionOptions()
        identity = ort.OrtValue.ortvalue_from_numpy(np.eye(32, dtype=np.float32))
        options.add_initializer("w", identity)
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        with counting() as work:
            assert_close(session.run(None, {"x": rand(3, 32)}), [rand(3, 32)])
        assert work["kernels"] == 1
    """)
