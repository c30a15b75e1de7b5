import numpy as np
import pytest
from onnx import TensorProto

from support.harness import FLOATS, check_op, check_rejects, f32, mlx_session, node_model, rand

COUNT = 40000
DRAWS = {
    "RandomUniform": ([], {"shape": [8, 9]}),
    "RandomNormal": ([], {"shape": [8, 9]}),
    "RandomUniformLike": ([rand(8, 9)], {}),
    "RandomNormalLike": ([rand(8, 9)], {}),
    "Bernoulli": ([np.full(72, 0.5, np.float32)], {}),
    "Multinomial": ([rand(8, 9)], {"sample_size": 9}),
    "Dropout": ([rand(8, 9), f32(0.5), np.array(True)], {}),
}


def draw(device, op, inputs, **node):
    model, feed = node_model(op, inputs, seed=1.0, **node)
    return mlx_session(model, device).run(None, feed)[0]


def floats_on(device):
    return FLOATS if device == "cpu" else FLOATS[:2]


@pytest.mark.parametrize("op", DRAWS)
def test_fresh_in_each_run_and_repeatable_with_a_seed(device, op):
    inputs, attributes = DRAWS[op]

    def runs(*seeds):
        """Three runs of a session for each seed, taking turns."""
        seeds = [seed if op == "Dropout" or seed is None else float(seed) for seed in seeds]
        models = [node_model(op, inputs, seed=seed, **attributes) for seed in seeds]
        sessions = [(mlx_session(model, device), feed) for model, feed in models]
        return [session.run(None, feed)[0].tobytes() for _ in range(3) for session, feed in sessions]

    mixed = runs(0, 1, None, None)
    assert len(set(mixed)) == len(mixed)
    assert runs(0) == mixed[::4]


def test_uniform(device):
    for dtype in floats_on(device):
        x = draw(device, "RandomUniformLike", [np.zeros(COUNT, dtype)], low=-2.0, high=6.0)
        assert x.dtype == dtype and x.min() >= -2 and x.max() < 6
        np.testing.assert_allclose(np.histogram(x.astype(float), 8, (-2, 6))[0] / COUNT, 1 / 8, atol=0.01)
        assert (x != x.astype(np.float32)).any() == (dtype == np.float64)


def test_normal(device):
    for dtype in floats_on(device):
        x = draw(device, "RandomNormalLike", [np.zeros(COUNT, dtype)], mean=3.0, scale=2.0)
        assert x.dtype == dtype
        quantiles = np.quantile((x.astype(float) - 3) / 2, [0.02275, 0.15866, 0.5, 0.84134, 0.97725])
        np.testing.assert_allclose(quantiles, [-2, -1, 0, 1, 2], atol=0.05)


@pytest.mark.parametrize("op", ["RandomUniformLike", "RandomNormalLike"])
@pytest.mark.parametrize("shape", [(), (2, 0), (3, 1, 5)])
def test_shapes_and_types(device, op, shape):
    x = draw(device, op, [np.zeros(shape, np.int64)], dtype=TensorProto.FLOAT16)
    assert (x.shape, x.dtype) == (shape, np.float16)


def test_bernoulli(device):
    chances = np.tile(np.float16([0, 0.125, 0.75, 1]), (COUNT, 1))
    shares = draw(device, "Bernoulli", [chances], dtype=TensorProto.BOOL).mean(0)
    np.testing.assert_allclose(shares, chances[0], atol=0.01)
    assert (shares[0], shares[3]) == (0, 1)


@pytest.mark.parametrize("samples", [1, COUNT // 2])
def test_multinomial(device, samples):
    logits = np.tile(f32([-np.inf, 500, np.nan, 500 + np.log(3), -np.inf]), (COUNT // samples, 1))
    picks = draw(device, "Multinomial", [logits], sample_size=samples)
    assert (picks.shape, picks.dtype) == ((COUNT // samples, samples), np.int32)
    assert set(picks.ravel()) == {1, 3}
    assert abs((picks == 3).mean() - 0.75) < 0.01


def test_multinomial_keeps_each_row_to_its_own_classes(device):
    allowed = np.arange(301) * 13
    logits = np.where(np.arange(4000) == allowed[:, None], f32(0), f32(-np.inf))
    picks = draw(device, "Multinomial", [logits], sample_size=2)
    np.testing.assert_array_equal(picks, np.stack([allowed, allowed], 1))


def test_dropout_in_training(device):
    for dtype in floats_on(device):
        x = rand(COUNT, dtype=dtype)
        model, feed = node_model("Dropout", [x, f32(0.75), np.array(True)], outputs=2, seed=1)
        y, mask = mlx_session(model, device).run(None, feed)
        np.testing.assert_array_equal(y, 4 * x * mask)
        assert abs(mask.mean() - 0.25) < 0.01
    check_rejects(device, "Dropout", [x, f32(0), np.array(True)], [x, f32(1), np.array(True)], "outside")


def test_dropout_at_inference(device):
    for opset in (7, 10):
        check_op(device, "Dropout", [rand(2, 3)], outputs=2, opset=opset, ratio=0.3)
    for rest in ([], [f32(0.5)], [None, np.array(False)], [f32(0), np.array(True)]):
        check_op(device, "Dropout", [rand(2, 3), *rest], outputs=2)


@pytest.mark.parametrize("shape", [[2**40], [2**30] * 3])
def test_an_absurd_shape_is_an_error(device, shape):
    model, feed = node_model("RandomNormal", [], shape=shape)
    with pytest.raises(Exception, match=r"limit|too many|memory"):
        mlx_session(model, device).run(None, feed)
