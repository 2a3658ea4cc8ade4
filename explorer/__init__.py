"""See which PyTorch ops fuse, why the others do not, and what it costs."""

from explorer.backends import compiled_plans
from explorer.entry import explore
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.kernel import Executor, Kernel
from explorer.measure.sweep import Sweep
from explorer.measure.timings import Timings
from explorer.partition.rules import Rules
from explorer.program import capture, record

__all__ = [
    "Executor",
    "ExplorerError",
    "ExplorerWarning",
    "Kernel",
    "Rules",
    "Sweep",
    "Timings",
    "capture",
    "compiled_plans",
    "explore",
    "record",
]
