"""How far one result is from another."""

import math
from typing import Any

import numpy as np

from .sessions import Feed

# Attention masks hold such values, which would hide every error beside them.
MASKING = 1e9


def error(got: Any, want: Any) -> float:
    """The largest error of a float, relative to its own size plus the tensor's root mean square.

    Any other difference, in a type, a shape, an integer, a NaN or an infinity, is infinite.
    """
    if isinstance(want, dict):
        return (
            error([got[key] for key in want], list(want.values())) if got.keys() == want.keys() else math.inf
        )
    if isinstance(want, list):
        return max(map(error, got, want), default=0.0) if len(got) == len(want) else math.inf
    got = np.asarray(got)
    want = np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return math.inf
    if want.dtype.kind != "f":
        return 0.0 if np.array_equal(got, want) else math.inf
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got = got[finite].astype(np.float64)
    want = want[finite].astype(np.float64)
    ordinary = want[np.abs(want) < MASKING]
    scale = math.sqrt(np.mean(ordinary**2)) if ordinary.size else 0.0
    with np.errstate(divide="ignore", over="ignore"):
        wrong = got != want
        return float(np.max(np.abs(got - want)[wrong] / (np.abs(want[wrong]) + scale), initial=0.0))


def worst_error(got: Feed, want: Feed) -> float:
    return max((error(got[name], value) for name, value in want.items()), default=0.0)


def describe(got: Any, want: Any) -> str:
    """The difference, in words."""
    if math.isfinite(found := error(got, want)):
        return f"relative error {found:.1e}"
    if not isinstance(want, np.ndarray):
        return "different contents"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
    wrong = got != want
    if want.dtype.kind == "f":
        wrong &= ~(np.isnan(got) & np.isnan(want))
        if (special := wrong & ~(np.isfinite(got) & np.isfinite(want))).any():
            wrong = special
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum()} of {want.size} elements, first {got[first]} instead of {want[first]} at {list(first)}"
    )
