"""Hooks on Python's imports."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `then` once the module has been imported, which may be at once."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then = name, then
        self._is_finding = False
        if module := sys.modules.get(name):
            then(module)
        else:
            sys.meta_path = [self, *sys.meta_path]  # a new list, since another thread may be going through the old

    def cancel(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_tell(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self.cancel()
                    self._then(module)

            spec.loader.exec_module = load_and_tell  # type: ignore[method-assign]
        return spec


class LookAgain:
    """Finds a module that was just written. Python relists only folders whose time changed, and ours never does."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        for folder in path or sys.path:
            sys.path_importer_cache.pop(folder, None)
        return PathFinder.find_spec(name, path, target)
