"""The test suite's helpers, which know how to get each model and how to drive it."""

import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
harness, decoding, zoo = map(importlib.import_module, ["harness", "llm.decoding", "models.zoo"])
