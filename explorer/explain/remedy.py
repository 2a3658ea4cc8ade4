"""A small change of rules that fuses some ops, found by partitioning again."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from torch import fx

from explorer.explain.diff import moved_ops
from explorer.explain.paths import fence_round, path_through
from explorer.partition.grouping import GroupedGraph
from explorer.partition.partitioner import partition
from explorer.partition.rules import OP_SETS, VIEW_RULES, Rules
from explorer.primitives.support import NONE
from explorer.wording import listed

MAX_FENCE = 12  # ops that a suggestion may keep eager: a longer list is no help, and each costs a partitioning

Lift = tuple[str, str | None]  # a what-if to take back: its setting, and its selector


class Remedy(NamedTuple):
    """`rules` and `change` are None if none was found. `sentence` claims no more than was tried or proved."""

    sentence: str
    rules: Rules | None = None
    change: str | None = None


class _Change(NamedTuple):
    settings: dict[str, Any]
    lifts: list[Lift]
    fence: list[str]  # ops to keep eager


def shared_partitions(p: GroupedGraph, ops: Sequence[fx.Node]) -> list[int]:
    return sorted(set.intersection(*(set(p.partitions_with(op)) for op in ops)))


def remedy(p: GroupedGraph, ops: Sequence[fx.Node]) -> Remedy:
    """`ops` are in graph order."""
    them, search = "them" if len(ops) == 2 else "it", _Search(p, ops)
    if any(map(search.is_unsupported, ops)):
        return Remedy(f"No change of rules fuses {them}.")
    if path_through(ops[0], ops[-1], search.is_unsupported):
        # A stray primitive of one, such as a broadcast, may still land beside the other.
        return Remedy("No change of rules puts the whole of both in one partition.")
    if change := search.by_settings() or search.by_fencing():
        words = _in_words(change)
        return Remedy(f"To fuse {them}, {words}.", search.rules_after(change), words)
    tried = ["the other settings of ops, single_op and views"]
    tried += ["taking back the what-ifs"] * bool(search.lifts) + ["keeping nearby ops eager"] * search.has_fenced
    return Remedy(f"Nothing that was tried fuses {them}: {'; '.join(tried)}.")


class _Search:
    def __init__(self, p: GroupedGraph, ops: Sequence[fx.Node]) -> None:
        self._p, self._ops = p, ops
        self._tried = [p]
        self.has_fenced = False
        self.lifts: list[Lift] = [(name, word) for name in ("eager", "as_view") for word in getattr(p.rules, name)]
        if p.rules.supported_by is not None:
            self.lifts.append(("supported_by", None))

    def is_unsupported(self, op: fx.Node) -> bool:
        return self._p.verdicts[op].support == NONE

    def by_settings(self) -> _Change | None:
        """Fewest settings changed, and then fewest ops moved."""
        best: tuple[int, int, _Change] | None = None
        for settings in _main_changes(self._p.rules):
            if best and len(settings) > best[0]:
                break
            change = _Change(settings, [], [])
            if not self._attempt(change):
                change = _Change(settings, self.lifts, [])
                if not (self.lifts and self._attempt(change)):
                    continue
                change = self._pared(change, "lifts")
            cost = len(settings) + len(change.lifts), len(moved_ops(self._p, self._outcome(change)))
            if best is None or cost < best[:2]:
                best = *cost, change
        return best[2] if best else None

    def by_fencing(self) -> _Change | None:
        """Merging is greedy, so a neighbour that joined first can be what makes the cycle or fills the partition."""
        loosest = {"ops": "nvfuser", "single_op": True, "views": "free"}
        settings = {name: value for name, value in loosest.items() if value != getattr(self._p.rules, name)}
        fence = [op.name for op in fence_round(self._ops[0], self._ops[-1], self.is_unsupported)]
        if not 0 < len(fence) <= MAX_FENCE:
            return None
        self.has_fenced = True
        change = _Change(settings, self.lifts, fence)
        if not self._attempt(change):
            return None
        for part in ("settings", "lifts", "fence"):
            change = self._pared(change, part)
        return change

    def rules_after(self, change: _Change) -> Rules:
        rules = self._p.rules
        kept: dict[str, Any] = {
            name: word and [other for other in getattr(rules, name) if (name, other) not in change.lifts]
            for name, word in change.lifts
        }
        kept["eager"] = [*kept.get("eager", rules.eager), *change.fence]
        return replace(rules, **change.settings, **kept)

    def _pared(self, change: _Change, part: str) -> _Change:
        """Without each edit of one part that the ops fuse without."""
        for edit in getattr(change, part):
            rest: Any = [other for other in getattr(change, part) if other != edit]
            rest = {name: change.settings[name] for name in rest} if part == "settings" else rest
            fewer = change._replace(**{part: rest})
            if self._attempt(fewer):
                change = fewer
        return change

    def _attempt(self, change: _Change) -> bool:
        return bool(shared_partitions(self._outcome(change), self._ops))

    def _outcome(self, change: _Change) -> GroupedGraph:
        p, rules = self._p, self.rules_after(change)
        if known := next((each for each in self._tried if each.rules == rules), None):
            return known
        self._tried.append(partition(p.graph, p.verdicts, rules, self._tried))
        return self._tried[-1]


def _main_changes(rules: Rules) -> list[dict[str, Any]]:
    """Fewest first. Turning single_op off is left out, since that only drops groups."""
    changes = []
    for views, ops, single_op in product((rules.views, *VIEW_RULES), OP_SETS, (rules.single_op, True)):
        settings = {"ops": ops, "single_op": single_op, "views": views}
        change = {name: value for name, value in settings.items() if value != getattr(rules, name)}
        if change not in changes:
            changes.append(change)
    return sorted(changes, key=len)


def _in_words(change: _Change) -> str:
    values = [f"{name}={value!r}".replace("'", '"') for name, value in change.settings.items()]
    edits = [f'remove "{word}" from {name}' if word else f"remove {name}" for name, word in change.lifts]
    if change.fence:
        edits.append(f"add {', '.join(map(json.dumps, change.fence))} to eager")
    return listed([f"set {' and '.join(values)}", *edits] if values else edits)
