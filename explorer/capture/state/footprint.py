"""The lines that a traced program ran, and so the objects that it can have touched."""

from __future__ import annotations

import functools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from explorer.capture.state.code import LineNames, lines_of, name_parts
from explorer.capture.state.holders import Holder, Owner
from explorer.capture.state.walk import Seen, Walk
from explorer.graph.origin import Origin

_SETS_BY_TEXT = {"setattr", "delattr", "__setattr__", "__dict__", "vars", "globals"}


class Ran(NamedTuple):
    """A line that ran."""

    line: LineNames
    seen: Seen
    owner: Owner | None
    place: tuple[str, int]  # the user's line that led to it

    @property
    def origin(self) -> Origin:
        return Origin.at(*self.place)


class Footprint:
    """Collects the lines that ran, and answers what they can have read or written."""

    def __init__(self) -> None:
        self._ran: dict[tuple[int, int], Ran] = {}

    def knows(self, code: types.CodeType, number: int) -> bool:
        return (id(code), number) in self._ran

    def add(self, seen: Seen, number: int, place: tuple[str, int]) -> None:
        if line := lines_of(seen.code).get(number):
            self._ran[id(seen.code), number] = Ran(line, seen, seen.owner, place)

    def mentioning(self, word: object) -> Iterator[Ran]:
        return (ran for ran in self._ran.values() if word in ran.line.words)

    def users_line(self, names: set[str]) -> Ran | None:
        """The first of the user's lines that reads one of these names."""
        return next((ran for ran in self.users_lines() if ran.line.loaded & names), None)

    def users_lines(self) -> list[Ran]:
        return [ran for ran in self._ran.values() if ran.owner is Owner.USER]

    def only_overwrites(self, name: object) -> bool:
        """Whether the lines that assign to this name make no use of its old value, as a counter's do."""
        lines = [ran.line for ran in self._ran.values() if name in ran.line.stored]
        return bool(lines) and not any(name in line.loaded for line in lines)

    def writer(self, holder: Holder, key: object) -> Owner:
        """Who changed an entry. A library may set up the user's module, and the user may assign to a library's."""
        is_hooks = "_hooks" in holder.path and not holder.is_by_name
        if is_hooks:
            owners = {ran.owner for ran in self._ran.values() if any("_hook" in word for word in ran.line.loaded)}
        else:
            owners = {ran.owner for ran in self._ran.values() if holder.is_by_name and key in ran.line.stored}
        if Owner.USER in owners:
            return Owner.USER
        return Owner.LAYER if Owner.LIBRARY in owners and holder.owner is Owner.USER else holder.owner

    def hidden_closures(self, walk: Walk) -> Iterator[Ran]:
        """The user's lines that ran in a closure which the walk did not find, such as one that torch holds."""
        functions = (item for item in walk.objects if type(item) is types.FunctionType)
        known = {id(function.__code__) for function in functions}
        known.update(id(inner) for ran in self._ran.values() for inner in ran.seen.code.co_consts)
        for ran in self._ran.values():
            cells = ran.line.loaded.intersection(ran.seen.code.co_freevars) - {"__class__"}
            if cells and ran.owner is Owner.USER and id(ran.seen.code) not in known:
                yield ran

    def may_write(self, holder: Holder, key: object) -> bool:
        """Whether any line could have assigned to this entry. Calls of a container's methods are not counted."""
        lines = [ran.line for ran in self._ran.values() if ran.owner is Owner.USER or holder.owner is not Owner.USER]
        if holder.is_by_name:
            by_text = (ran for ran in self._ran.values() if not _SETS_BY_TEXT.isdisjoint(ran.line.words))
            # Torch's modules do so for every attribute, so a library's line counts only for a name that it spells.
            is_set_by_text = any(ran.owner is Owner.USER or key in ran.line.words for ran in by_text)
            return is_set_by_text or any(key in line.stored for line in lines)
        return any(line.writes_items for line in lines)

    def touched(self, walk: Walk) -> dict[int, tuple[Any, Ran | None]]:
        """By id, each object that the names on those lines lead to, with the line that has the last of the names."""
        lines = sorted(self._ran.values(), key=lambda ran: ran.owner is Owner.USER)
        words = {word: ran for ran in lines for word in ran.line.words}
        pairs = {pair: ran for ran in lines for pair in ran.line.pairs}
        lookups = [(ran, name_parts(ran.seen.code)) for ran in self.users_lines() if ran.line.looks_up_by_text]

        @functools.cache
        def line_naming(name: str) -> Ran | None:
            return words.get(name) or next((ran for ran, parts in lookups if _may_find(ran, parts, name, walk)), None)

        pending: deque[tuple[str, Any, Ran | None]] = deque((name, value, None) for name, value in walk.links[0])
        for ran in reversed(lines):
            if ran.owner in (Owner.USER, Owner.LIBRARY):
                names = ran.line.words if "globals" in ran.line.words else ran.line.globals
                pending += ((name, ran.seen.globals[name], ran) for name in names if name in ran.seen.globals)
                pending += ((name.rpartition(".")[2], sys.modules.get(name), ran) for name in ran.line.imports)

        found: dict[int, tuple[Any, Ran | None]] = {}
        met: set[tuple[int, str]] = set()
        while pending:
            name, value, ran = pending.popleft()
            is_standard = _is_standard_module(value)
            if (key := (id(value), name if is_standard else "")) in met:
                continue
            met.add(key)
            found.setdefault(id(value), (value, ran))
            for inner, part in walk.links.get(id(vars(value) if is_standard else value), ()):
                # A standard module has so many names that any line's words would find one.
                naming = pairs.get((name, inner)) if is_standard else line_naming(inner)
                if naming or not inner:
                    is_nearer = inner and naming and (naming.owner is Owner.USER or not ran)
                    pending.append((inner, part, naming if is_nearer else ran))
        return found


def _may_find(ran: Ran, parts: tuple[str, ...], name: object, walk: Walk) -> bool:
    """Whether a line that looks up by text can have found this name. `getattr` needs it from somewhere."""
    if "getattr" not in ran.line.loaded or name in walk.texts:
        return True
    return isinstance(name, str) and (name.startswith(parts) or name.endswith(parts))


def _is_standard_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType) and _is_standard(vars(value).get("__name__", ""))


@functools.lru_cache(maxsize=1024)
def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy") and module != "__main__"
