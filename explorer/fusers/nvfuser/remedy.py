"""A small change of rules that fuses some ops, found by partitioning again."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from torch import fx

from explorer.explain.moves import moved_ops
from explorer.explain.paths import consumers, neighbours, path_from, path_through, producers, reached, shortest
from explorer.graph.ops import Graph, is_op, producer
from explorer.partition.fuser import Pays, Remedy
from explorer.partition.grouping import GroupedGraph, Search
from explorer.partition.rules import OP_SETS, VIEW_RULES, Rules
from explorer.primitives.support import NONE
from explorer.remembered import remembered
from explorer.wording import listed

MAX_FENCE = 12  # ops that a suggestion may keep eager: a longer list is no help, and each costs a partitioning


class _Edit(NamedTuple):
    verb: str  # "set" a main rule, "remove" a what-if, or "add" an op to eager
    setting: str
    value: Any


_Change = tuple[_Edit, ...]


class RuleSearch:
    """The search for one grouped graph, which keeps what it has tried.

    A thorough one also tries keeping nearby ops eager, which takes new partitionings for each pair of ops.
    """

    def __init__(self, p: GroupedGraph, search: Search) -> None:
        self._p, self._known, self._may_fence = p, search.known, search.is_thorough
        self._known.setdefault(p.fuser, p)
        rules = p.log.rules
        self._outcomes: dict[_Change, GroupedGraph] = {}
        self._moved: dict[_Change, int] = {}
        # Turning single_op off is left out, since that only drops groups.
        choices = product((rules.views, *VIEW_RULES), OP_SETS, (rules.single_op, True))
        changes = (self._setting(ops=ops, single_op=single_op, views=views) for views, ops, single_op in choices)
        self._settings = sorted(dict.fromkeys(changes), key=len)
        lifts = [_Edit("remove", name, word) for name in ("eager", "as_view") for word in getattr(rules, name)]
        if rules.supported_by is not None:
            lifts.append(_Edit("remove", "supported_by", None))
        self._lifts = tuple(lifts)

    def find(self, ops: Sequence[fx.Node], pays: Pays = lambda _: True) -> Remedy:
        """`ops` are one or two, in graph order."""
        them = "them" if len(ops) == 2 else "it"
        if any(map(self._is_unsupported, ops)):
            return Remedy(f"No change of rules fuses {them}.")
        if self._has_unsupported_between(ops[0], ops[-1]):
            # A stray primitive of one, such as a broadcast, may still land beside the other.
            return Remedy("No change of rules puts the whole of both in one partition.")
        tried = ["the other settings of ops, single_op and views"]
        if self._lifts:
            tried.append("taking back the what-ifs")
        change = None
        for each in self._by_settings(ops):
            change = change or each
            if pays(self._outcome(each).fuser):
                change = each
                break
        if not change and self._may_fence and 0 < len(fence := _fence_round(ops, self._is_unsupported)) <= MAX_FENCE:
            tried.append("keeping nearby ops eager")
            change = self._by_fencing(ops, fence)
        if not change:
            return Remedy(f"Nothing that was tried fuses {them}: {'; '.join(tried)}.")
        words = _in_words(change)
        return Remedy(f"To fuse {them}, {words}.", self._outcome(change).fuser, words)

    def _by_settings(self, ops: Sequence[fx.Node]) -> Iterator[_Change]:
        """Those that fuse the ops: fewest edits first, and then fewest ops moved."""
        found: list[_Change] = []
        for change in self._settings:
            shorter = [each for each in found if len(each) < len(change)]
            yield from sorted(shorter, key=self._size)
            found = [each for each in found if each not in shorter]
            if self._fuses(change, ops):
                found.append(change)
            elif self._lifts and self._fuses(change + self._lifts, ops):
                found.append(self._pared(change + self._lifts, self._lifts, ops))
        yield from sorted(found, key=self._size)

    def _size(self, change: _Change) -> tuple[int, int]:
        if change not in self._moved:
            self._moved[change] = len(moved_ops(self._p, self._outcome(change)))
        return len(change), self._moved[change]

    def _by_fencing(self, ops: Sequence[fx.Node], fence: list[fx.Node]) -> _Change | None:
        """Merging is greedy, so a neighbour that joined first can be what makes the cycle or fills the partition."""
        loosest = self._setting(ops="nvfuser", single_op=True, views="free")
        change = (*loosest, *self._lifts, *(_Edit("add", "eager", op.name) for op in fence))
        return self._pared(change, change, ops) if self._fuses(change, ops) else None

    def _pared(self, change: _Change, doubtful: _Change, ops: Sequence[fx.Node]) -> _Change:
        """Without each doubtful edit that the ops fuse without."""
        for edit in doubtful:
            fewer = tuple(other for other in change if other != edit)
            if self._fuses(fewer, ops):
                change = fewer
        return change

    def _fuses(self, change: _Change, ops: Sequence[fx.Node]) -> bool:
        outcome = self._outcome(change)
        return not set(outcome.partitions_with(ops[0])).isdisjoint(outcome.partitions_with(ops[-1]))

    def _outcome(self, change: _Change) -> GroupedGraph:
        if change not in self._outcomes:
            p, fuser = self._p, self._p.fuser.with_rules(_edited(self._p.log.rules, change))
            if fuser not in self._known:
                self._known[fuser] = fuser.group_graph(p.graph, p.verdicts, self._known.values())
            self._outcomes[change] = self._known[fuser]
        return self._outcomes[change]

    def _setting(self, **wanted: Any) -> _Change:
        rules = self._p.log.rules
        return tuple(_Edit("set", name, value) for name, value in wanted.items() if value != getattr(rules, name))

    def _is_unsupported(self, op: fx.Node) -> bool:
        return self._p.verdicts[op].support == NONE

    def _has_unsupported_between(self, first: fx.Node, last: fx.Node) -> bool:
        known = _pairs_searched(self._p.graph)
        if (first, last) not in known:
            known[first, last] = bool(path_through(first, last, self._is_unsupported))
        return known[first, last]


@remembered
def _pairs_searched(_graph: Graph) -> dict[tuple[fx.Node, fx.Node], bool]:
    """Whether an unsupported op lies between each, which no rule changes."""
    return {}


def _fence_round(ops: Sequence[fx.Node], is_unsupported: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The ops that could merge with `ops` or with those that join them, and are not needed to join them."""
    first, last = ops[0], ops[-1]

    def partners(op: fx.Node) -> list[fx.Node]:
        readers = (user for operand in op.all_input_nodes for user in consumers(producer(operand)))
        return [other for other in (*neighbours(op), *readers) if is_op(other) and not is_unsupported(other)]

    link = path_from(first, last) or shortest([first], {last}, partners)
    needed = reached(link, consumers) & reached(link, producers)
    return sorted({other for op in needed for other in partners(op)} - needed)


def _edited(rules: Rules, change: _Change) -> Rules:
    values = dict(vars(rules))
    for verb, setting, value in change:
        if verb == "add":
            value = [*values[setting], value]
        elif verb == "remove" and value:
            value = [other for other in values[setting] if other != value]
        values[setting] = value
    return Rules(**values)


def _in_words(change: _Change) -> str:
    values = [f"{name}={value!r}".replace("'", '"') for verb, name, value in change if verb == "set"]
    edits = [f"set {' and '.join(values)}"] if values else []
    edits += (
        f'remove "{word}" from {name}' if word else f"remove {name}" for verb, name, word in change if verb == "remove"
    )
    if fence := [json.dumps(name) for verb, _, name in change if verb == "add"]:
        edits.append(f"add {', '.join(fence)} to eager")
    return listed(edits)
