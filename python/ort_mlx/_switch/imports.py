"""Acts on a module once it has been imported, without importing it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Watcher:
    """A finder that leaves the finding to the others, and acts after their loader."""

    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.act = act

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            # One loader may serve many modules, and a module may be reloaded.
            if module.__name__ == self.name and self in sys.meta_path:
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self.act(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def once_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    if sys.modules.get(name):
        # This waits for another thread that is still importing it.
        act(importlib.import_module(name))
    else:
        sys.meta_path.insert(0, _Watcher(name, act))
