"""Stops a build that was given too old a Python. Keep it to syntax that any Python 3 reads."""

import platform
import sys

OLDEST = (3, 11)

if sys.version_info < OLDEST:
    sys.exit(
        f"ort-mlx needs Python 3.11 or later, and {sys.executable} is {platform.python_version()}; "
        "name a newer one, as in `make PYTHON=python3.11`"
    )
