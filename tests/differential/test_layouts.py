"""Every kernel gives the CPU provider's answer on views and at ragged sizes."""

import numpy as np
import onnx
import pytest

from differential.layouts import FAMILIES, draw_case, slack
from support.harness import UNOPTIMIZED, mlx_session, reference_outputs

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def check_seeds(device, family, seeds):
    for seed in seeds:
        model, feed = draw_case(family, seed)
        shapes = {name: (array.dtype.name, array.shape) for name, array in feed.items()}
        case = "\n".join([f"seed {seed}: {shapes}", *map(onnx.printer.to_text, model.graph.node)])
        wanted = reference_outputs(model, feed)
        for got, want in zip(mlx_session(model, device, UNOPTIMIZED).run(None, feed), wanted, strict=True):
            tolerance = slack(want) if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=case, strict=True)


@each_family
def test_views_and_ragged_sizes(device, family):
    check_seeds(device, family, range(20))


@pytest.mark.soak
@each_family
@pytest.mark.parametrize("first", range(20, 320, 50))
def test_many_views_and_ragged_sizes(device, family, first):
    check_seeds(device, family, range(first, first + 50))
