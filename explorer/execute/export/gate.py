"""The check of nvFuser's launches, as source that an exported module can carry."""

from __future__ import annotations

import hashlib
import inspect
import re

from explorer.execute.nvfuser.safety import (
    accesses,
    binaries,
    expressions,
    gate,
    hooks,
    image,
    integers,
    memory,
    proof,
    search,
)

# Each comes after those that it imports.
FILES = (image, binaries, hooks, memory, integers, search, expressions, accesses, proof, gate)
_JOINED_IMPORT = re.compile(r"^from (?:explorer|__future__)\S* import (?:\([^)]*\)|.*)\n", re.MULTILINE)
_LOADER = '''@functools.cache
def _safety():
    """The code below, as a module. It refuses a launch unless every load and store is in bounds and aligned."""
    name = "nvfuser_safety_{digest}"
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
        exec(_SAFETY, vars(sys.modules[name]))
    return sys.modules[name]


_SAFETY = r{quotes}
{source}{quotes}
'''


def gate_source() -> str:
    """Defines `_safety()`. It needs `functools`, `sys` and `types`."""
    files = (_JOINED_IMPORT.sub("", inspect.getsource(file)) for file in FILES)
    source = "\n\n".join(["from __future__ import annotations", *files])
    return _LOADER.format(digest=hashlib.sha256(source.encode()).hexdigest()[:8], source=source, quotes="'" * 3)
