"""Python runs this at start-up while `ort_mlx.enable()` has this folder in PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_the_hidden_sitecustomize() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


try:
    _run_the_hidden_sitecustomize()
finally:
    # The program may start a Python of another environment, which has no such package or an older one.
    try:
        from ort_mlx._switch import inherit
    except ImportError:
        pass
    else:
        inherit()
