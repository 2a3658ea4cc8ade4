"""The smallest change of rules that fuses some ops, found by partitioning again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from torch import fx

from explorer.partition.diff import moved_ops
from explorer.partition.partitioner import Partitioning, partition
from explorer.partition.paths import path_through
from explorer.partition.rules import OP_SETS, VIEW_RULES, Rules
from explorer.partition.wording import listed
from explorer.primitives.support import NONE

Lift = tuple[str, str | None]  # a what-if to take back: its setting, and its selector


class Remedy(NamedTuple):
    rules: Rules
    change: str


def shared_partitions(p: Partitioning, ops: Sequence[fx.Node]) -> list[int]:
    return sorted(set.intersection(*(set(p.partitions_with(op)) for op in ops)))


def remedy(p: Partitioning, ops: Sequence[fx.Node]) -> Remedy | None:
    """Fewest settings changed, and then fewest ops moved. `ops` are in graph order."""

    def is_unsupported(op: fx.Node) -> bool:
        return p.verdicts[op].support == NONE

    if any(map(is_unsupported, ops)) or path_through(ops[0], ops[-1], is_unsupported):
        return None
    search = _Search(p, ops)
    best: tuple[int, int, Remedy] | None = None
    for settings in _main_changes(p.rules):
        if best and len(settings) > best[0]:
            break
        if found := search.fewest_lifts(settings):
            lifts, outcome = found
            cost = len(settings) + len(lifts), len(moved_ops(p, outcome))
            if best is None or cost < best[:2]:
                best = *cost, Remedy(outcome.rules, _in_words(settings, lifts))
    return best[2] if best else None


class _Search:
    def __init__(self, p: Partitioning, ops: Sequence[fx.Node]) -> None:
        self._p, self._ops = p, ops
        self._tried = [p]
        self._lifts: list[Lift] = [(name, word) for name in ("eager", "as_view") for word in getattr(p.rules, name)]
        if p.rules.supported_by is not None:
            self._lifts.append(("supported_by", None))

    def fewest_lifts(self, settings: dict[str, Any]) -> tuple[list[Lift], Partitioning] | None:
        """Take back every what-if, and then restore each one that is not in the way."""
        if outcome := self._attempt(settings, []):
            return [], outcome
        lifts = self._lifts
        if not (lifts and (outcome := self._attempt(settings, lifts))):
            return None
        for lift in self._lifts:
            fewer = [other for other in lifts if other != lift]
            if fewer and (without := self._attempt(settings, fewer)):
                lifts, outcome = fewer, without
        return lifts, outcome

    def _attempt(self, settings: dict[str, Any], lifts: list[Lift]) -> Partitioning | None:
        p = self._p
        kept: dict[str, Any] = {
            name: word and [other for other in getattr(p.rules, name) if (name, other) not in lifts]
            for name, word in lifts
        }
        outcome = partition(p.graph, p.verdicts, replace(p.rules, **settings, **kept), self._tried)
        self._tried.append(outcome)
        return outcome if shared_partitions(outcome, self._ops) else None


def _main_changes(rules: Rules) -> list[dict[str, Any]]:
    """Fewest first. Turning single_op off is left out, since that only drops groups."""
    changes = []
    for views, ops, single_op in product((rules.views, *VIEW_RULES), OP_SETS, (rules.single_op, True)):
        settings = {"ops": ops, "single_op": single_op, "views": views}
        change = {name: value for name, value in settings.items() if value != getattr(rules, name)}
        if change not in changes:
            changes.append(change)
    return sorted(changes, key=len)


def _in_words(settings: dict[str, Any], lifts: list[Lift]) -> str:
    values = [f"{name}={value!r}".replace("'", '"') for name, value in settings.items()]
    edits = [f'remove "{word}" from {name}' if word else f"remove {name}" for name, word in lifts]
    return listed([f"set {' and '.join(values)}", *edits] if values else edits)
