"""The ops of a source line or a module, as a user names it."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import PurePath

from torch import fx

from explorer.errors import ExplorerError
from explorer.graph.ops import Graph
from explorer.graph.origin import Origin
from explorer.wording import listed

_LINE = re.compile(r"(.+?):(\d+)(?::\d+)?")  # an editor may add the column
_MODEL_NAMES = ("self", "model", "module", "_orig_mod")  # what a model or its wrapper is called from outside


def at_line(graphs: Mapping[str, Graph], text: str) -> dict[str, list[fx.Node]]:
    """By graph, the ops of `model.py:12`. A line that has none of its own stands for those of what it calls."""
    typed = _LINE.fullmatch(text)
    if not typed:
        return {}
    parts, line = re.split(r"[/\\]", os.path.expanduser(typed[1]).lower()), int(typed[2])
    own: dict[str, list[tuple[str, fx.Node]]] = {}
    called: dict[str, list[tuple[str, fx.Node]]] = {}
    for name, op, origin in _placed(graphs):
        if origin.line == line:
            own.setdefault(origin.file, []).append((name, op))
        for file in {file for file, number in origin.callers if number == line}:
            called.setdefault(file, []).append((name, op))
    by_file = called | own
    likeness = {file: _shared_ending(parts, file) for file in by_file}
    files = [file for file in by_file if likeness[file] == max(likeness.values()) > 0]
    if len(files) > 1:
        paths = listed(Origin.at(file, line).path for file in files)
        raise ExplorerError(f"{text!r} fits {len(files)} files: {paths}. Give more of the path.")
    return _by_graph(by_file[files[0]]) if files else {}


def in_module(graphs: Mapping[str, Graph], text: str) -> dict[str, list[fx.Node]]:
    """By graph, the ops of `layers.0.mlp`, `layers[0].mlp`, `layers.*.mlp` or every `mlp`, with their submodules'."""
    parts = re.sub(r"\[['\"]?(\w+)['\"]?\]", r".\1", text.partition(" ×")[0]).strip(".").split(".")
    modules = {origin.module for graph in graphs.values() for origin in graph.origins.values() if origin.module}
    found = _modules_named(parts, modules)
    while not found and len(parts) > 1 and parts[0] in _MODEL_NAMES:
        parts = parts[1:]
        found = _modules_named(parts, modules)
    return _by_graph((name, op) for name, op, origin in _placed(graphs) if origin.module in found)


def _modules_named(parts: list[str], modules: Iterable[str]) -> set[str]:
    """Those in which the name starts nearest the top, so that a model's `norm` is not its layers' too."""
    by_depth: dict[int, set[str]] = {}
    for module in modules:
        path = module.lower().split(".")
        for depth in range(len(path) - len(parts) + 1):
            if all(map(_fits, parts, path[depth:])):
                by_depth.setdefault(depth, set()).add(module)
    return by_depth[min(by_depth)] if by_depth else set()


def _fits(typed: str, part: str) -> bool:
    """A layer's number may be given as `*` or `0–3,7`. It is `*` itself where one graph serves every layer."""
    if not re.fullmatch(r"\*|\d+([-–,]\d+)*", typed):
        return typed == part
    if "*" in (typed, part):
        return part == "*" or part.isdecimal()
    spans = (re.split("[-–]", span) for span in typed.split(","))
    return part.isdecimal() and any(int(span[0]) <= int(part) <= int(span[-1]) for span in spans)


def _shared_ending(parts: list[str], file: str) -> int:
    """How many of the last parts of a typed path are the file's. A notebook's cell goes by its title."""
    origin = Origin.at(file, 0)
    own = [part.lower() for part in (*PurePath(os.path.abspath(file)).parts[:-1], origin.title)]
    if parts[-1] == PurePath(file).name.lower():
        own[-1] = parts[-1]
    return len(list(takewhile(bool, map(operator.eq, reversed(parts), reversed(own)))))


def _placed(graphs: Mapping[str, Graph]) -> Iterable[tuple[str, fx.Node, Origin]]:
    for name, graph in graphs.items():
        yield from ((name, op, graph.origins[op.name]) for op in graph.ops if op.name in graph.origins)


def _by_graph(ops: Iterable[tuple[str, fx.Node]]) -> dict[str, list[fx.Node]]:
    found: dict[str, list[fx.Node]] = {}
    for name, op in ops:
        found.setdefault(name, []).append(op)
    return found
