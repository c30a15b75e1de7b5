import numpy as np
import pytest

from support.element_types import check_floats
from support.harness import check_op, check_rejects, i64, rand

LOSSES = ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]
LABELS = i64([[0, 3], [2, 2], [1, 0]])


@pytest.mark.parametrize("op", LOSSES)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weights", [[], [abs(rand(4))]])
def test_loss(device, op, reduction, weights):
    node = {"reduction": reduction, "outputs": 1 + LOSSES.index(op)}
    check_op(device, op, [rand(3, 4, 2), LABELS, *weights], **node)
    for ignored in (2, -100):
        labels = np.where(LABELS == 2, ignored, LABELS).astype(np.int32)
        check_op(device, op, [rand(3, 4, 2), labels, *weights], ignore_index=ignored, **node)


def test_element_types(device):
    def loss(x, labels):
        return np.mean(np.log(np.exp(x).sum(1)) - x[np.arange(len(x)), labels])

    check_floats(device, "SoftmaxCrossEntropyLoss", [rand(5000, 4), np.arange(5000) % 4], loss)


@pytest.mark.parametrize("op", LOSSES)
@pytest.mark.parametrize(("labels", "message"), [(LABELS + 1, "outside"), (LABELS[:1], "do not fit")])
def test_bad_labels(device, op, labels, message):
    check_rejects(device, op, [rand(3, 4, 2), LABELS], [rand(3, 4, 2), labels], message)
