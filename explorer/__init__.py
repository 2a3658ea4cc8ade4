"""See which PyTorch ops fuse, why the others do not, and what it costs."""

from explorer.backends import compiled_plans
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.partition.rules import Rules
from explorer.program import capture

__all__ = ["ExplorerError", "ExplorerWarning", "Rules", "capture", "compiled_plans"]
