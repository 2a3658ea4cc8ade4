"""The partitioner's decisions, one at a time, with the tags that show each op's groups.

A group of primitives gets its tag, such as G3, in the first step that names it. It keeps the tag until it merges into a
larger group or is dropped. An op bears the tag of each group that holds a part of it, and "eager" for a part sent back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from explorer.fusers.nvfuser.apart import trail_ops
from explorer.fusers.nvfuser.decisions import Drop, Merge, Trim
from explorer.fusers.nvfuser.merging import Trail
from explorer.fusers.nvfuser.reasons import refusal_clause, removal_clause
from explorer.graph.ops import label, producer
from explorer.partition.grouping import GroupedGraph
from explorer.wording import counted, listed


@dataclass(frozen=True)
class ReplayStep:
    """`kind` is "merge", "refuse", "drop", "trim" or, for the last step, "done"."""

    kind: str
    ops: tuple[str, ...]
    sentence: str
    effect: str = field(default="", repr=False, compare=False)  # the same, in terms of tags
    tags: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, compare=False)  # where they changed
    _cycle: tuple[GroupedGraph, Trail] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def path(self) -> tuple[str, ...]:
        """The cycle that a refused merge would have made. It can span the model, so it is spelled out on demand."""
        return tuple(op.name for op in trail_ops(*self._cycle)) if self._cycle else ()

    def __str__(self) -> str:
        return self.sentence


def replay(p: GroupedGraph) -> list[ReplayStep]:
    """Left out are the decisions that change no op's tags, and a refusal that has been told."""
    playback = _Playback(p)
    steps = (playback.merge(each) if isinstance(each, Merge) else playback.remove(each) for each in p.log.decisions)
    return [*filter(None, steps), playback.finish()]


@dataclass(eq=False)
class _Tagged:
    nodes: set[int]
    number: int = 0  # of its tag. Until it has one, it holds parts of one op at most


class _Playback:
    def __init__(self, p: GroupedGraph) -> None:
        self._p, self._nodes = p, p.primitives.nodes
        self._of = [_Tagged({number}) for number in range(len(self._nodes))]
        self._count = 0  # of tags given
        self._removed: set[int] = set()
        self._tags: dict[fx.Node, tuple[str, ...]] = {}
        self._refused: set[frozenset[object]] = set()  # pairs of groups, and pairs of ops
        self._said: Counter[str] = Counter()

    def merge(self, merge: Merge) -> ReplayStep | None:
        first, last = self._part(merge, merge.into), self._part(merge, merge.other)
        if merge.refused:
            # A result that nothing has joined yet stands for the primitive that makes it.
            if first is None and self._nodes[merge.at].step:
                first = self._nodes[merge.at].inputs[0]
            return None if first is None or last is None else self._refuse(merge, first, last)
        kept, gone = sorted((self._of[merge.into], self._of[merge.other]), key=_seniority)
        effect = ""
        if first is not None and last is not None:
            kept_op, gone_op = (self._nodes[n].op for n in ((first, last) if first in kept.nodes else (last, first)))
            if gone.number:
                effect = f"{self._tag(gone)} merges into {self._tag(kept)}."
            elif all(self._of[number] is not kept for number in self._parts_of(gone_op)):
                joins = f"{gone_op.name} joins" if kept.number else f"{kept_op.name} and {gone_op.name} form"
                effect = f"{joins} {self._tag(kept)}."
        kept.nodes |= gone.nodes
        for number in gone.nodes:
            self._of[number] = kept
        if not effect or first is None or last is None:
            return None
        ops, opening = self._opening(merge, first, last)
        return self._step("merge", ops, f"{opening}, so their groups merge", effect, [first, last, *gone.nodes])

    def remove(self, removal: Drop | Trim) -> ReplayStep | None:
        parts = [number for number in removal.nodes if self._is_part(number)]
        ops, group = self._p.ops_in(parts), self._of[parts[0]]
        self._removed.update(parts)
        stays = any(self._is_part(number) and number not in self._removed for number in group.nodes)
        if stays:
            self._tag(group)
        if all(self._tags.get(op) == self._tags_of(op) for op in ops):
            return None
        if isinstance(removal, Trim):
            labels = listed(label(self._p.graph, op) for op in ops)
            kind, sentence = "trim", f'views="trim" takes the views of {labels} off the edge of their group'
        else:
            is_whole = set(parts).issuperset(self._parts_of(ops[0]))
            subject = f"{'' if is_whole else 'Part of '}{label(self._p.graph, ops[0])}"
            kind, sentence = "drop", f"{subject} goes back to eager: {removal_clause(self._p, removal)}"
        effect = f"{self._tag(group)} {'keeps the rest' if stays else 'is gone'}." if group.number else ""
        return self._step(kind, ops, sentence, effect, parts)

    def finish(self) -> ReplayStep:
        p = self._p
        firsts = [next(filter(self._is_part, members)) for members in p.partitions]
        places = listed(f"{self._tag(self._of[number])} is P{id_}" for id_, number in enumerate(firsts))
        eager = sum(not p.partitions_with(op) for op in p.graph.ops)
        result = f"The result is {counted(len(p.partitions), 'partition')} and {counted(eager, 'eager op')}"
        return self._step("done", [], result, places and f"{places}.", firsts)

    def _refuse(self, merge: Merge, first: int, last: int) -> ReplayStep | None:
        ops, opening = self._opening(merge, first, last)
        told: set[frozenset[object]] = {frozenset(ops), frozenset((self._of[first], self._of[last]))}
        if told & self._refused:
            return None
        self._refused |= told
        sentence = f"{opening}, but their groups do not merge: {refusal_clause(self._p, merge)}"
        effect = f"{self._tag(self._of[first])} and {self._tag(self._of[last])} stay apart."
        return self._step("refuse", ops, sentence, effect, [first, last], merge.trail)

    def _opening(self, merge: Merge, first: int, last: int) -> tuple[list[fx.Node], str]:
        source = producer(self._nodes[merge.at].op)
        a, b = sorted((self._nodes[first].op, self._nodes[last].op), key=lambda op: op is not source)
        one, other, shared = (label(self._p.graph, op) for op in (a, b, source))
        if a is b:
            return [a], f"Two groups hold parts of {one}"
        return [a, b], f"{one} feeds {other}" if a is source else f"{one} and {other} both read from {shared}"

    def _step(
        self, kind: str, ops: list[fx.Node], said: str, effect: str, touched: Iterable[int], trail: Trail | None = None
    ) -> ReplayStep:
        tags = {op: self._tags_of(op) for op in self._p.ops_in(filter(self._is_part, touched))}
        changed = {op.name: new for op, new in tags.items() if new != self._tags.get(op)}
        self._tags |= tags
        self._said[said] += 1
        sentence = f"{said}." if self._said[said] == 1 else f"{said}, this time for part {self._said[said]}."
        return ReplayStep(kind, tuple(op.name for op in ops), sentence, effect, changed, trail and (self._p, trail))

    def _tag(self, group: _Tagged) -> str:
        if not group.number:
            group.number = self._count = self._count + 1
        return f"G{group.number}"

    def _tags_of(self, op: fx.Node) -> tuple[str, ...]:
        parts = set(self._parts_of(op))
        numbers = sorted({self._of[number].number for number in parts - self._removed} - {0})
        tags = tuple(f"G{number}" for number in numbers)
        return (*tags, "eager") if parts & self._removed else tags

    def _part(self, merge: Merge, side: int) -> int | None:
        """The primitive for whose sake the group of node `side` takes part. A lone getitem has none."""
        found = (number for number in (side, *self._readers(merge.at)) if self._is_part(number))
        return next((number for number in found if self._of[number] is self._of[side]), None)

    def _readers(self, number: int) -> Iterator[int]:
        for user in self._nodes[number].users:
            yield from self._readers(user) if self._nodes[user].is_getitem else [user]

    def _parts_of(self, op: fx.Node) -> Iterator[int]:
        return filter(self._is_part, self._p.primitives.members[op])

    def _is_part(self, number: int) -> bool:
        """A getitem is not: whatever it merges with, it ends up beside its producer."""
        return self._nodes[number].step is not None and not self._nodes[number].is_getitem


def _seniority(group: _Tagged) -> tuple[bool, int, int]:
    return not group.number, -len(group.nodes), group.number
