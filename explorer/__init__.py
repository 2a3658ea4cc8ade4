"""See which PyTorch ops fuse, why the others do not, and what it costs."""

from explorer.backends import compiled_plans
from explorer.entry import explore
from explorer.errors import ExplorerError, ExplorerWarning
from explorer.execute.kernel import Executor, Kernel
from explorer.partition.rules import Rules
from explorer.plan import compare
from explorer.pretend import dry_run
from explorer.program import capture, record
from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.trace.trace import load_trace

__all__ = [
    "Executor",
    "ExplorerError",
    "ExplorerWarning",
    "Kernel",
    "Rules",
    "Sweep",
    "Timings",
    "capture",
    "compare",
    "compiled_plans",
    "dry_run",
    "explore",
    "load_trace",
    "record",
]
