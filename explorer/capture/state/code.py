"""Whose code a piece of code is, and the names that it mentions."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from explorer.capture.state.holders import Owner
from explorer.graph.origin import is_torchs

_PACKAGES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), *site.getsitepackages())
_PYTHON = sysconfig.get_path("stdlib")
_OURS = str(Path(__file__).parents[2])
_CAPTURING = tuple(str(Path(_OURS, folder)) for folder in ("capture", "torch_internals", "step", "script"))
# These change by themselves or from other threads, and no tensor's value depends on them.
_PLUMBING = (
    *("IPython", "ipykernel", "zmq", "traitlets", "tqdm", "rich", "_pytest", "debugpy", "coverage", "numpy"),
    "triton",  # a launch becomes one op
)
# The parts of torch and Python whose objects hold a program's state.
_STATEFUL = (
    *("torch.nn", "torch.optim", "torch.distributions", "torch.amp", "torch.ao", "torch.utils.data"),
    *("argparse", "collections", "configparser", "functools", "types", "_thread"),
)
# These report on a program or load its parts. What they read and write on the way decides no tensor's value.
_REPORTERS = (
    *("logging", "warnings", "_py_warnings", "traceback", "linecache", "pdb", "bdb"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "loguru", "absl", "structlog"),
    *(name for name in _PLUMBING if name not in ("numpy", "traitlets")),
)
LOOKS_UP_BY_TEXT = frozenset(("getattr", "vars", "__dict__", "eval", "attrgetter"))


class CodeNames(NamedTuple):
    """The names that a code object mentions."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    words: tuple[str, ...]  # what may be the name of an attribute
    stored_globals: tuple[str, ...]

    @property
    def needs_real_globals(self) -> bool:
        return bool(self.stored_globals) or not {"globals", "eval", "exec"}.isdisjoint(self.globals)


class LineNames(NamedTuple):
    """The names on one line of code."""

    words: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    pairs: frozenset[tuple[str, str]]  # `a.b`
    loaded: frozenset[str]
    stored: frozenset[str]
    writes_items: bool
    looks_up_by_text: bool  # by a name that is not on the line


def lines_of(code: CodeType) -> dict[int, LineNames]:
    """The names on each line of a code object, by line number."""
    return _lines_of(code, code.co_linetable)  # code objects that differ only in their lines may be equal


@functools.lru_cache(maxsize=8192)
def _lines_of(code: CodeType, _table: bytes) -> dict[int, LineNames]:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    by_line: dict[int, list[tuple[dis.Instruction, dis.Instruction]]] = {}
    for before, each in itertools.pairwise(instructions):
        if each.positions and each.positions.lineno:
            by_line.setdefault(each.positions.lineno, []).append((before, each))
    return {number: _line(code.co_name, pairs) for number, pairs in by_line.items()}


def _line(function: str, pairs: list[tuple[dis.Instruction, dis.Instruction]]) -> LineNames:
    instructions = [each for _, each in pairs]

    def names(*kinds: str) -> frozenset[str]:
        values = (each.argval for each in instructions if each.opname.startswith(kinds))
        return frozenset(item for value in values for item in _flat(value) if isinstance(item, str))

    loaded = names("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "IMPORT_FROM")
    stored = names("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF")
    texts = frozenset(filter(str.isidentifier, names("LOAD_CONST")))
    dotted = (
        (str(_flat(before.argval)[-1]).rpartition(".")[2], each.argval)
        for before, each in pairs
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and before.argval
    )
    writes = (
        each.opname.endswith(("E_SUBSCR", "STORE_SLICE")) or each.argrepr in ("+=", "|=", "-=") for each in instructions
    )
    return LineNames(
        loaded | stored | texts | {function},
        names("LOAD_GLOBAL", "LOAD_NAME"),
        names("IMPORT_NAME"),
        frozenset(dotted),
        loaded,
        stored,
        any(writes),
        not LOOKS_UP_BY_TEXT.isdisjoint(loaded) and (not texts or any(map(_builds_text, instructions))),
    )


def _builds_text(instruction: dis.Instruction) -> bool:
    is_formatting = "FORMAT" in instruction.opname or instruction.argval in ("format", "join")
    return is_formatting or instruction.argrepr in ("+", "%")


def name_parts(code: CodeType) -> tuple[str, ...]:
    """The pieces of text from which this code may build a name, such as `layer` in `f"layer{i}"`."""
    texts = (item for value in code.co_consts for item in _flat(value) if isinstance(item, str))
    return tuple(part for text in texts if " " not in text for part in re.findall(r"(?<!%)\b\w+", text))


def _flat(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> CodeNames:
    """The names in a code object, and in the functions that it defines."""
    instructions = list(dis.get_instructions(code))
    nested = [names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    constants = (item for value in code.co_consts for item in _flat(value))
    own = CodeNames(
        tuple(each.argval for each in instructions if each.opname.endswith("_GLOBAL") or each.opname == "LOAD_NAME"),
        tuple(each.argval for each in instructions if each.opname == "IMPORT_NAME"),
        (code.co_name, *code.co_names, *(item for item in constants if isinstance(item, str) and item.isidentifier())),
        tuple(each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")),
    )
    return CodeNames(*(tuple(dict.fromkeys(sum(column, ()))) for column in zip(own, *nested, strict=True)))


def owner_of(module: object, file: str | None = None) -> Owner | None:
    """The owner of what the named module defines, or None for a module that is never looked into."""
    if not isinstance(module, str):
        return Owner.USER
    if not file or file.startswith("<"):  # generated code belongs to the module that it was made for
        file = "" if module == "__main__" else getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return _owner(module, file or "")


def is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_globals.get("__name__"), frame.f_code.co_filename) is Owner.USER


def is_capturing(file: str) -> bool:
    """Whether it is one of our files that stand on the stack while a program is captured."""
    return file.startswith(_CAPTURING)


def is_ours(module: object) -> bool:
    return isinstance(module, str) and module.startswith("explorer.") and not module.startswith("explorer.gallery")


def only_reports(module: object) -> bool:
    """Whether the named module logs, imports or debugs, and so decides no tensor's value."""
    return isinstance(module, str) and module.partition(".")[0] in _REPORTERS


def holds_state(module: str) -> bool:
    """Whether the named part of torch or Python has objects that hold a program's state."""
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
