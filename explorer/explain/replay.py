"""The partitioner's decisions, one at a time, in op names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from explorer.explain.paths import trail_ops
from explorer.explain.reasons import refusal_clause, removal_clause
from explorer.graph.ops import label, producer
from explorer.partition.decisions import Decision, Drop, Merge
from explorer.partition.grouping import GroupedGraph
from explorer.partition.merging import Trail
from explorer.wording import counted, listed


@dataclass(frozen=True)
class ReplayStep:
    """`kind` is "merge", "refuse", "drop", "trim" or, for the last step, "done"."""

    kind: str
    ops: tuple[str, ...]
    sentence: str
    _cycle: tuple[GroupedGraph, Trail] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def path(self) -> tuple[str, ...]:
        """The cycle that a refused merge would have made. It can span the model, so it is spelled out on demand."""
        return tuple(op.name for op in trail_ops(*self._cycle)) if self._cycle else ()

    def __str__(self) -> str:
        return self.sentence


def replay(p: GroupedGraph) -> list[ReplayStep]:
    """Merges among the primitives of one op are left out."""
    steps = [_step(p, decision, ops) for decision, ops in _Playback(p).shown()]
    eager = sum(not p.partitions_with(op) for op in p.graph.ops)
    result = f"The result is {counted(len(p.partitions), 'partition')} and {counted(eager, 'eager op')}."
    return [*steps, ReplayStep("done", (), result)]


def groups_after(p: GroupedGraph, n: int) -> list[list[str]]:
    """The groups once the first `n` steps are taken. An op has none until the partitioner has reached it."""
    playback, reached = _Playback(p), len(p.primitives.nodes)
    for taken, (decision, _) in enumerate(playback.shown()):
        if taken >= n:
            return playback.groups(reached)
        reached = decision.at if isinstance(decision, Merge) else 0
    if n <= playback.count:
        return playback.groups(0) if n > 0 else []
    return [[op.name for op in ops] for ops in p.partition_ops]


class _Playback:
    """Applies the recorded decisions to a union-find of the nodes."""

    def __init__(self, p: GroupedGraph) -> None:
        self._p = p
        nodes = p.primitives.nodes
        self._parent = list(range(len(nodes)))
        self._some_ops = [[node.op] if node.step else [] for node in nodes]  # by root: two are enough to tell
        self._removed: set[int] = set()
        self.count = 0

    def shown(self) -> Iterator[tuple[Decision, list[fx.Node]]]:
        """The decisions worth a step, with their ops. Each is given just before it is applied."""
        for decision in self._p.log.decisions:
            ops = self._pair(decision) if isinstance(decision, Merge) else self._p.ops_in(decision.nodes)
            if ops:
                yield decision, ops
                self.count += 1
            if not isinstance(decision, Merge):
                self._removed.update(decision.nodes)
            elif not decision.refused:
                a, b = self._root(decision.into), self._root(decision.other)
                self._parent[a] = b
                self._some_ops[b] = list(dict.fromkeys(self._some_ops[a] + self._some_ops[b]))[:2]

    def groups(self, reached: int) -> list[list[str]]:
        by_root: dict[int, dict[str, None]] = {}
        for number, node in enumerate(self._p.primitives.nodes[reached:], reached):
            if node.step and number not in self._removed:
                by_root.setdefault(self._root(number), {})[node.op.name] = None
        # A primitive that has yet to join the rest of its op is no group of its own.
        in_company = {name for names in by_root.values() if len(names) > 1 for name in names}
        groups = dict.fromkeys(tuple(names) for names in by_root.values())
        return [list(names) for names in groups if len(names) > 1 or names[0] not in in_company]

    def _pair(self, merge: Merge) -> list[fx.Node]:
        nodes = self._p.primitives.nodes
        sides = [self._some_ops[self._root(number)] for number in (merge.into, merge.other)]
        if not all(sides):
            return []
        a, b = (
            nodes[n].op if nodes[n].step else side[0] for n, side in zip((merge.into, merge.other), sides, strict=True)
        )
        if a is b and not merge.refused and [a] in sides:
            return []
        return [a] if a is b else [a, b]

    def _root(self, number: int) -> int:
        while (parent := self._parent[number]) != number:
            self._parent[number] = self._parent[parent]
            number = parent
        return number


def _step(p: GroupedGraph, decision: Decision, ops: list[fx.Node]) -> ReplayStep:
    names, labels = tuple(op.name for op in ops), [label(p.graph, op) for op in ops]
    if not isinstance(decision, Merge):
        clause = removal_clause(p, decision)
        if isinstance(decision, Drop):
            return ReplayStep("drop", names, f"{labels[0]} goes back to eager: {clause}.")
        return ReplayStep(
            "trim", names, f'views="trim" takes the views of {listed(labels)} off the edge of their group.'
        )
    visited = p.primitives.nodes[decision.at].op
    if len(ops) == 1:
        opening = f"Two groups hold parts of {labels[0]}"
    elif decision.at == decision.into and p.primitives.nodes[decision.at].step:
        opening = f"{labels[0]} feeds {labels[1]}"
    else:
        opening = f"{labels[0]} and {labels[1]} both read from {label(p.graph, producer(visited))}"
    if not decision.refused:
        return ReplayStep("merge", names, f"{opening}, so their groups merge.")
    sentence = f"{opening}, but their groups do not merge: {refusal_clause(p, decision)}."
    return ReplayStep("refuse", names, sentence, (p, decision.trail) if decision.trail else None)
