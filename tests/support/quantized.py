"""Operands for the quantized operators."""

import numpy as np


def draw(dtype, *shape, seed=0):
    """Integers over the whole range of their type, the same for the same arguments."""
    info = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(info.min, info.max + 1, shape), dtype)
