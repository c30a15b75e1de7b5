"""How far one result is from another."""

import math
from typing import Any

import numpy as np

from .bfloat16 import widened
from .console import Report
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
    got = widened(got)
    want = widened(want)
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


def measures(got: Any, want: Any) -> Report:
    """Each is `None` where it is not a finite number. The last two are over elements finite on both sides."""
    found = error(got, want)
    report: Report = {"error": found if math.isfinite(found) else None, "cosine": None, "max_abs_error": None}
    is_numeric = isinstance(want, np.ndarray) and widened(want).dtype.kind in "biuf"
    if is_numeric and (got.dtype, got.shape) == (want.dtype, want.shape):
        got = widened(got).astype(np.float64).ravel()
        want = widened(want).astype(np.float64).ravel()
        finite = np.isfinite(got) & np.isfinite(want)
        with np.errstate(all="ignore"):
            largest = np.max(np.abs(got - want)[finite], initial=0.0)
            ordinary = finite & (np.abs(want) < MASKING)
            got = got[ordinary]
            want = want[ordinary]
            cosine = np.clip(got @ want / np.linalg.norm(got) / np.linalg.norm(want), -1, 1)
        report["max_abs_error"] = float(largest) if np.isfinite(largest) else None
        report["cosine"] = float(cosine) if np.isfinite(cosine) else None
    return report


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
    got = widened(got)
    want = widened(want)
    wrong = got != want
    if want.dtype.kind == "f":
        wrong &= ~(np.isnan(got) & np.isnan(want))
        if (special := wrong & ~(np.isfinite(got) & np.isfinite(want))).any():
            wrong = special
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum()} of {want.size} elements, first {got[first]} instead of {want[first]} at {list(first)}"
    )
