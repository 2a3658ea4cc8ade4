"""Python imports this as it starts. Any version of it may, so the syntax here is old."""

import importlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

if sys.version_info >= (3, 11):  # noqa: UP036
    importlib.import_module("explorer_without_torch").load("explorer.script.joining").join()

# This file hides the user's own of the same name, which must still run.
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
_this = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _this
