import numpy as np
import pytest

from support.harness import check_op, check_rejects, rand
from support.transformer import MS, check_as, each_float, tables

OP = "MRotaryEmbedding"
IMAGE = np.random.default_rng(0).integers(0, 30, (3, 2, 5))
TEXT = np.broadcast_to(np.arange(5) + np.array([[3], [9]]), (3, 2, 5)).copy()
FORMS = {
    "sections": ((2, 5, 32), {"num_heads": 2}),
    "alternating": ((2, 3, 5, 16), {"mrope_layout": 1}),
    "partial": ((2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16, "interleaved": 1, "scale": 0.5}),
}


@each_float
@pytest.mark.parametrize("positions", [IMAGE, TEXT], ids=["image", "text"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form(device, dtype, form, positions):
    shape, node = FORMS[form]
    inputs = [rand(*shape), positions, *tables(30, 8)]
    check_as(device, dtype, OP, inputs, weights=[2, 3], domain=MS, mrope_section=[3, 3, 2], **node)


def test_a_replay_takes_other_positions(device):
    check_op(
        device, OP, [rand(2, 5, 32), TEXT, *tables(30, 8)], domain=MS, num_heads=2, mrope_section=[4, 0, 4]
    )


@pytest.mark.parametrize(
    ("positions", "message"),
    [(IMAGE + 20, "position"), (TEXT - 4, "position"), (IMAGE[:2], "three for each")],
)
def test_bad_positions_are_an_error(device, positions, message):
    good = [rand(2, 5, 32), IMAGE, *tables(30, 8)]
    bad = [good[0], positions, *good[2:]]
    check_rejects(device, OP, good, bad, message, domain=MS, num_heads=2, mrope_section=[3, 3, 2])
