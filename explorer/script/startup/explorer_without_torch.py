"""Imports a module of the package without its __init__, which takes seconds. Run as a script, it is the keeper."""

import importlib
import sys
import types
from pathlib import Path


def load(name: str) -> types.ModuleType:
    package = sys.modules["explorer"] = types.ModuleType("explorer")
    package.__path__ = [str(Path(__file__).parents[2])]
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["explorer"]


if __name__ == "__main__":
    load("explorer.script.keeper").keep(sys.argv[1])
