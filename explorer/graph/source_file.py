"""The text of a file or a notebook cell, as it was when its ops were captured."""

from __future__ import annotations

import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any


class SourceFile:
    """One version of a file. `running` is the code of its functions, which may come from an earlier one."""

    def __init__(self, name: str, lines: Sequence[str], running: Sequence[CodeType]) -> None:
        self.name, self.lines, self._running = name, lines, running

    def __reduce__(self) -> tuple[Any, ...]:
        return source_file, (self.name,)

    def text(self, line: int) -> str:
        """Empty if the line cannot be read, or is not the one that ran."""
        return self.lines[line - 1].rstrip() if 0 < line <= len(self.lines) and not self.was_edited(line) else ""

    def was_edited(self, line: int) -> bool:
        """Whether the function that ran at this line was edited after Python had loaded it."""
        return any(line in span for span in self._edited)

    @cached_property
    def _edited(self) -> list[range]:
        if not (self._running and self.lines):
            return []
        try:
            with warnings.catch_warnings(action="ignore"):  # the import has given them
                written = set(
                    map(_outline, _nested(compile("".join(self.lines), self.name, "exec", dont_inherit=True)))
                )
        except SyntaxError:
            written = set()
        return [_span(code) for code in self._running if _outline(code) not in written]


_KNOWN: dict[str, tuple[SourceFile, str, object]] = {}  # with the name and the spec of its module


def source_file(name: str) -> SourceFile:
    """The file as it is now. It is the same object until the file changes or its module is loaded again."""
    linecache.checkcache(name)
    # All code from eval and exec has this one name, under which Python 3.13.0 keeps the command of `python -c`.
    lines = [] if name == "<string>" else linecache.getlines(name)
    if name in _KNOWN:
        known, module_name, spec = _KNOWN[name]
        if (known.lines is lines or known.lines == lines) and _namespace(module_name).get("__spec__") is spec:
            return known
    module_name = next((each for each in list(sys.modules) if _namespace(each).get("__file__") == name), "")
    namespace = _namespace(module_name)
    is_plain = type(namespace.get("__loader__")) is SourceFileLoader  # another loader may rewrite what it imports
    running = [code for code in _functions(namespace, module_name) if code.co_filename == name] if is_plain else []
    _KNOWN[name] = SourceFile(name, lines, running), module_name, namespace.get("__spec__")
    return _KNOWN[name][0]


def _namespace(module_name: str) -> dict[str, Any]:
    """A module's variables, read without waking one that loads lazily."""
    module = sys.modules.get(module_name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _functions(namespace: dict[str, Any], module_name: str) -> Iterator[CodeType]:
    """The code of a module's functions and of its classes' methods, behind any decorators."""
    members = list(namespace.values())
    for member in list(members):
        if issubclass(type(member), type) and vars(member).get("__module__") == module_name:
            members += vars(member).values()
    for member in members:
        while type(member) in (FunctionType, staticmethod, classmethod) and hasattr(member, "__wrapped__"):
            member = member.__wrapped__
        if type(member) is FunctionType:
            yield member.__code__


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _span(code: CodeType) -> range:
    last = max((line for each in _nested(code) for _, _, line in each.co_lines() if line), default=code.co_firstlineno)
    return range(code.co_firstlineno, last + 1)


def _outline(code: CodeType) -> tuple[range, tuple[str, ...]]:
    """Its lines and the names in it. Bytecode would differ where another release of Python had compiled it."""
    return _span(code), code.co_names
