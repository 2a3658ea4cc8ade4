"""Finds where in the user's model one of Dynamo's graphs runs. Dynamo knows only the function that it compiled."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Mapping
from types import FrameType, MappingProxyType
from typing import NamedTuple

from torch import nn

from explorer.capture.state.code import is_ours
from explorer.graph.origin import is_torchs
from explorer.torch_internals import MODULE_CALL_CODE
from explorer.torch_internals.dynamo import is_resumed, is_scaffolding, uncompiled

_ENTRIES = ("explorer.program", "explorer.entry")  # what is further out on the stack is not the program


class Enclosing(NamedTuple):
    """The path of the module that runs a graph, and by their ids the paths of all the modules in its model.

    One graph serves every layer of a kind, so in `path` the number of a repeated layer is `*`.
    `lines` are those on the stack. The last is in the function that the graph is of, unless that is torch's.
    """

    path: str = ""
    paths: Mapping[int, str] = MappingProxyType({})
    lines: tuple[tuple[str, int], ...] = ()


def lines_on_stack(frame: FrameType | None) -> tuple[tuple[str, int], ...]:
    """The program's lines that are running, outermost first and without torch's."""
    lines, is_left_at_break = [], False
    while frame and (module := frame.f_globals.get("__name__")) not in _ENTRIES:
        file = frame.f_code.co_filename
        if _may_be_programs(file) and not is_ours(module):
            if not is_left_at_break:
                lines.append((file, frame.f_lineno))
            is_left_at_break = is_resumed(frame.f_code)
        frame = frame.f_back
    return tuple(reversed(lines))


@functools.lru_cache(maxsize=1024)
def _may_be_programs(file: str) -> bool:
    return not (is_torchs(file) or is_scaffolding(file))


def enclosing_now() -> Enclosing:
    """Reads it from the modules that are being called on this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is MODULE_CALL_CODE)
    running = [uncompiled(frame.f_locals["self"]) for frame in frames]  # innermost first
    lines = lines_on_stack(sys._getframe())
    if not running:
        return Enclosing(lines=lines)
    paths = {id(module): path for path, module in running[-1].named_modules()}
    exact = next(paths[id(module)] for module in running if id(module) in paths)
    general = _with_stars(running[-1], exact)
    for key, path in paths.items():
        if f"{path}.".startswith(f"{exact}."):
            paths[key] = general + path.removeprefix(exact)
    return Enclosing(general, paths, lines)


def _with_stars(model: nn.Module, path: str) -> str:
    parts, parent = [], model
    for name in path.split(".") if path else ():
        child = parent.get_submodule(name)
        is_repeated = name.isdecimal() and sum(type(each) is type(child) for each in parent.children()) > 1
        parts.append("*" if is_repeated else name)
        parent = child
    return ".".join(parts)
