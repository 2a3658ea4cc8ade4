"""Whose code a piece of code is, and the names that it mentions."""

from __future__ import annotations

import dis
import functools
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from explorer.capture.holders import Owner
from explorer.graph.origin import is_torchs

_PACKAGES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), *site.getsitepackages())
_PYTHON = sysconfig.get_path("stdlib")
_OURS = str(Path(__file__).parents[1])
# These change by themselves or from other threads, and no tensor's value depends on them.
_PLUMBING = ("IPython", "ipykernel", "zmq", "traitlets", "tqdm", "rich", "_pytest", "debugpy", "coverage", "numpy")
# The parts of torch and Python whose objects hold a program's state.
_STATEFUL = (
    *("torch.nn", "torch.optim", "torch.distributions", "torch.amp", "torch.ao"),
    *("argparse", "collections", "configparser", "functools", "types", "_thread"),
)


class Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    words: tuple[str, ...]  # what may be the name of an attribute


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    """Those of the functions that it defines are included."""
    steps = list(dis.get_instructions(code))
    nested = [names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    constants = (item for value in code.co_consts for item in (value if isinstance(value, tuple) else [value]))
    own = Names(
        tuple(step.argval for step in steps if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME"),
        tuple(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        (code.co_name, *code.co_names, *(item for item in constants if isinstance(item, str) and item.isidentifier())),
    )
    return Names(*(tuple(dict.fromkeys(sum(column, ()))) for column in zip(own, *nested, strict=True)))


def owner_of(module: object, file: str | None = None) -> Owner | None:
    """Of what the named module defines. None for what is never looked into."""
    if not isinstance(module, str):
        return Owner.USER
    if not file or file.startswith("<"):  # generated code belongs to the module that it was made for
        file = "" if module == "__main__" else getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return _owner(module, file or "")


def holds_state(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in _STATEFUL)


@functools.lru_cache(maxsize=4096)
def _owner(module: str, file: str) -> Owner | None:
    package = module.partition(".")[0]
    if package in _PLUMBING or (file.startswith(_OURS) and not module.startswith("explorer.gallery")):
        return None
    if module.startswith(("torch.nn.modules", "torch.nn.utils")):
        return Owner.LIBRARY
    if package == "torch" or is_torchs(file):
        return Owner.TORCH
    if file.startswith(_PACKAGES) or "site-packages" in file:
        return Owner.LIBRARY
    is_pythons = file.startswith(_PYTHON) if file else package in sys.stdlib_module_names
    return Owner.TORCH if is_pythons else Owner.USER
