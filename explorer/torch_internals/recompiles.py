"""Hears when Dynamo compiles a function again, and reads its guards to see whether it will."""

from __future__ import annotations

import contextlib
import linecache
import re
import types
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import convert_frame
from torch._dynamo.guards import DictGuardManager, strip_local_scope
from torch.utils._pytree import tree_map
from torch.utils._traceback import shorten_filename

_REASONS, _COMPILE = convert_frame.get_and_maybe_log_recompilation_reasons, convert_frame._compile
_ON_A_NUMBER = re.compile(r"(\S+) == (-?\d[\d.e+-]*)\s+#")
_ON_NO_ENTRY = re.compile(r"not ___dict_contains\(('\w+'), (\S+)\)")  # as when a counter starts in the class
_PLACE = re.compile(r"# ([^#\n]+?\.py|<[^>]+>):(\d+) in \S+")


class FailedGuard(NamedTuple):
    """A guard of the function `code` that does not hold, with the file and line that it came from if Dynamo says.

    compiled: how many times the function had been compiled, or 0 if it is the next call that will fail.
    """

    code: types.CodeType
    guard: str
    place: tuple[str, int] | None
    compiled: int


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit  # type: ignore[no-any-return]


@contextlib.contextmanager
def recompiles_heard(hear: Callable[[FailedGuard], None]) -> Iterator[None]:
    """Only the innermost of these blocks hears."""

    def reasons(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
        found = _REASONS(entries, frame, *args, **kwargs)
        own = [reason for reason in found if "BACKEND_MATCH" not in reason]
        if own and not kwargs.get("skip_logging"):
            hear(_failed(frame.f_code, own[0].partition(": ")[2], len(own)))
        return found

    with mock.patch.object(convert_frame, "get_and_maybe_log_recompilation_reasons", reasons):
        yield


class NumberGuards:
    """The guards on numbers of the frames that are compiled while `noting`. `lasting` has the ids of what to keep."""

    def __init__(self, lasting: Container[int]) -> None:
        self._lasting = lasting
        self._frames: list[tuple[types.CodeType, Any, dict[str, Any]]] = []

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        def compile_frame(code: types.CodeType, globals_: Any, locals_: Any, *args: Any, **kwargs: Any) -> Any:
            result = _COMPILE(code, globals_, locals_, *args, **kwargs)
            if result.guarded_code:
                kept = {name: self._lasting_part(value) for name, value in locals_.items()}
                self._frames.append((code, result.guarded_code.guard_manager, kept))
            return result

        with mock.patch.object(convert_frame, "_compile", compile_frame):
            yield

    def failing(self) -> Iterator[FailedGuard]:
        """Those that do not hold any more, since the call itself has changed their numbers."""
        for code, guards, locals_ in self._frames:
            for text in _guard_texts(guards.root):
                with contextlib.suppress(Exception):  # it is about a value that was not kept
                    if _number_has_changed(text, guards.global_scope, locals_):
                        yield _failed(code, strip_local_scope(text), 0)

    def _lasting_part(self, value: Any) -> Any:
        """An activation that was kept would count as memory of the step's."""
        if id(value) not in self._lasting and type(value) in (tuple, list, dict):
            return tree_map(self._lasting_part, value, is_leaf=lambda part: part is not value)
        return value if id(value) in self._lasting and not isinstance(value, torch.Tensor) else None


def _number_has_changed(guard: str, globals_: dict[str, Any], locals_: dict[str, Any]) -> bool:
    if found := _ON_A_NUMBER.match(guard):
        source, before = found[1], float(found[2])
    elif found := _ON_NO_ENTRY.match(guard):
        source, before = f"{found[2]}[{found[1]}]", None
    else:
        return False
    now = eval(source, dict(globals_), {"L": locals_})
    return type(now) in (int, float) and now != before


def _guard_texts(manager: Any) -> Iterator[str]:
    yield from (text for guard in manager.get_leaf_guards() for text in guard.verbose_code_parts())
    if isinstance(manager, DictGuardManager):
        children = [child for pair in manager.get_key_value_managers().values() for child in pair if child]
    else:
        children = manager.get_child_managers()
    for child in children:
        yield from _guard_texts(child)


def _failed(code: types.CodeType, text: str, compiled: int) -> FailedGuard:
    guard = text.partition("\n")[0].partition("  #")[0].strip()
    guard = guard.replace("fn.__closure__[0].cell_contents.", "").replace("_orig_mod.", "")
    return FailedGuard(code, guard, _place_in(text, code), compiled)


def _place_in(text: str, code: types.CodeType) -> tuple[str, int] | None:
    """Dynamo cuts the start off a file's path. It has read the guard's line, so linecache has the whole path."""
    if not (place := _PLACE.search(text)):
        return None
    files = (file for file in (code.co_filename, *linecache.cache) if shorten_filename(file) == place[1])
    return next(((file, int(place[2])) for file in files), None)
