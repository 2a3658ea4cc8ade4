"""Where a step's predicted kernel time changed, by module and source line. Lines may have moved or been edited."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import groupby

from explorer.cost.line_words import place_of
from explorer.cost.lines import Line
from explorer.cost.totals import Total
from explorer.files import shortest_path
from explorer.graph.modules import merged_modules

_ALIKE = 0.6  # difflib's ratio, from which a line is taken for another one edited
_DWARFED = 0.01  # of the largest change


@dataclass(frozen=True, eq=False)
class LineCost:
    """A line's time in one way to run a step, as plain values that a file can hold.

    source: as in "src/model.py:12". ops: their names in the plan, by graph.
    """

    source: str
    text: str
    by_module: Mapping[str, float]
    ops: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, line: Line, *, eager: bool = False, folder: str | None = None) -> LineCost:
        """The path is relative to `folder`, by default the working one, if it lies there."""
        by_module: dict[str, float] = defaultdict(float)
        for share in line.eager_shares if eager else line.shares:
            by_module[share.origin.module if share.origin else ""] += share.seconds
        ops: dict[str, list[str]] = defaultdict(list)
        for graph, op in dict.fromkeys((share.group.graph, op) for share in line.shares for op in share.ops):
            ops[graph].append(op)
        text = line.origin.text() if line.origin else ""
        return cls(shortest_path(line.path, folder), text, dict(by_module), dict(ops))

    @property
    def seconds(self) -> float:
        return sum(self.by_module.values(), 0.0)


@dataclass(frozen=True, repr=False)
class LineChange:
    """A line whose time changed. It has the place and text of the later version, unless that lacks it.

    modules: those in which it changed, such as `layers.0–31.mlp ×32`. seconds: in those, before and after.
    status: "kept", "edited", "new" or "gone". ops: their names in the later plan, by graph.
    """

    source: str
    text: str
    modules: tuple[str, ...]
    seconds: tuple[float, float]
    status: str
    ops: Mapping[str, Sequence[str]]

    @property
    def total(self) -> Total:
        return Total(self.place, *self.seconds)

    @property
    def place(self) -> str:
        status = "" if self.status == "kept" else f" ({self.status})"
        return f"{place_of(self.source, self.modules)}{status}"

    def __repr__(self) -> str:
        return f"{self.place}: {self.total.values}"


def line_changes(before: Sequence[LineCost], after: Sequence[LineCost]) -> list[LineChange]:
    """Largest change first. The changes add up to that of the step's kernel time."""
    changes = (change for old, new in _pairs(before, after) for change in _changes(old, new))
    return sorted(changes, key=lambda each: -abs(each.seconds[1] - each.seconds[0]))


def largest(changes: Sequence[LineChange], count: int) -> list[LineChange]:
    """The first few, without those that the largest dwarfs."""
    sizes = [abs(each.seconds[1] - each.seconds[0]) for each in changes[:count]]
    return [each for each, size in zip(changes, sizes, strict=False) if size >= _DWARFED * sizes[0]]


def _changes(old: LineCost | None, new: LineCost | None) -> Iterator[LineChange]:
    """The modules in which a line hardly changed are set apart, so that they do not hide those in which it did."""
    line, was, now = new or old, old.by_module if old else {}, new.by_module if new else {}
    if line is None or math.isclose(sum(was.values()), sum(now.values())):
        return
    status = "gone" if not new else "new" if not old else "kept" if _known_as(old) == _known_as(new) else "edited"
    times = {name: (was.get(name, 0.0), now.get(name, 0.0)) for name in {**now, **was}}
    sizes = {name: abs(after - before) for name, (before, after) in times.items() if not math.isclose(before, after)}
    least = _DWARFED * max(sizes.values(), default=0)
    for _, group in groupby(sorted(sizes, key=lambda name: -sizes[name]), lambda name: sizes[name] < least):
        modules = list(group)
        seconds = sum(times[name][0] for name in modules), sum(times[name][1] for name in modules)
        names = merged_modules([name for name in modules if name in now] or modules)
        yield LineChange(line.source, line.text, tuple(names), seconds, status, new.ops if new else {})


def _pairs(before: Sequence[LineCost], after: Sequence[LineCost]) -> Iterator[tuple[LineCost | None, LineCost | None]]:
    """Each line with its other version, by the surest key that finds one. Lines that are alike pair up in order."""
    old, new = (dict.fromkeys(sorted(side, key=_position)) for side in (before, after))
    keys: list[Callable[[LineCost], Hashable]] = [
        lambda line: (_known_as(line), _kinds_of_module(line), _position(line)[0]),
        lambda line: (_known_as(line), _kinds_of_module(line)),
        lambda line: (_known_as(line), _position(line)[0]),  # its module was renamed or wrapped
        _known_as,
    ]
    for key in keys:
        for left, right in _alike(list(old), list(new), key):
            for pair in _in_order(left, right):
                del old[pair[0]], new[pair[1]]
                yield pair
    for left, right in _alike(list(old), list(new), _kinds_of_module):
        edits = [(SequenceMatcher(None, a.text, b.text).ratio(), a, b) for a in left for b in right if a.text]
        for ratio, a, b in sorted(edits, key=lambda edit: -edit[0]):
            if ratio >= _ALIKE and a in old and b in new:
                del old[a], new[b]
                yield a, b
    yield from ((line, None) for line in old)
    yield from ((None, line) for line in new)


def _alike(
    old: list[LineCost], new: list[LineCost], key: Callable[[LineCost], Hashable]
) -> list[tuple[list[LineCost], list[LineCost]]]:
    found: dict[Hashable, tuple[list[LineCost], list[LineCost]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((old, new)):
        for line in lines:
            found[key(line)][side].append(line)
    return list(found.values())


def _in_order(old: list[LineCost], new: list[LineCost]) -> Iterator[tuple[LineCost, LineCost]]:
    """Where a line was written once more or once less, those that cost as before are taken to be the old ones."""
    was, now = ([f"{line.seconds:.6e}" for line in side] for side in (old, new))
    for _, start, end, new_start, new_end in SequenceMatcher(None, was, now).get_opcodes():
        yield from zip(old[start:end], new[new_start:new_end], strict=False)


def _known_as(line: LineCost) -> Hashable:
    """Its text without spaces, or its place if the text cannot be read."""
    return "".join(line.text.split()) or _position(line)


def _kinds_of_module(line: LineCost) -> frozenset[str]:
    return frozenset(re.sub(r"\d+", "#", name) for name in line.by_module)


def _position(line: LineCost) -> tuple[str, int]:
    """The file's name without its folder, on any system, and the line's number."""
    file, _, number = line.source.rpartition(":")
    return re.split(r"[/\\]", file)[-1], int(number) if number.isdecimal() else 0
