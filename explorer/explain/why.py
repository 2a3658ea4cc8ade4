"""Why one op runs where it does, or why two ops do not share a partition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from explorer.explain.reasons import Remedies, reason_for, why_apart
from explorer.graph.ops import is_op, label
from explorer.partition.grouping import GroupedGraph
from explorer.partition.rules import Rules
from explorer.wording import partition_names


@dataclass(frozen=True, repr=False)
class Answer:
    """Prints as its `text`.

    together: whether the ops share a partition, or whether the one op is in any.
    path: the ops that keep them apart, in order.
    rules, change: rules under which they were seen to fuse, and the difference in words.
    """

    text: str
    graph: str
    ops: tuple[str, ...]
    together: bool
    path: tuple[str, ...] = ()
    rules: Rules | None = None
    change: str | None = None

    def __repr__(self) -> str:
        return self.text


def why(p: GroupedGraph, a: fx.Node, b: fx.Node | None = None, *, remedies: Remedies | None = None) -> Answer:
    """Questions that are given the same `remedies` share the work of looking for other rules."""
    asked = [a] if b is None or b is a else [a, b]
    names, ops = tuple(op.name for op in asked), sorted(asked)
    if shared := sorted(set(p.partitions_with(ops[0])).intersection(p.partitions_with(ops[-1]))):
        return Answer(_together(p, ops, shared), p.graph.name, names, True)

    causes, path = why_apart(p, *ops) if len(ops) == 2 else ([], [])
    fix = (remedies or Remedies(p)).find(ops)
    text = " ".join(dict.fromkeys([*_apart(p, ops), *causes, fix.sentence]))
    return Answer(text, p.graph.name, names, False, tuple(op.name for op in path if is_op(op)), fix.rules, fix.change)


def _together(p: GroupedGraph, ops: Sequence[fx.Node], shared: list[int]) -> str:
    if len(ops) == 1:
        return reason_for(p, ops[0])
    sentence = f"{label(p.graph, ops[0])} and {label(p.graph, ops[1])} are fused together in {partition_names(shared)}."
    return " ".join([sentence, *(reason_for(p, op) for op in ops if len(p.partitions_with(op)) > 1)])


def _apart(p: GroupedGraph, ops: Sequence[fx.Node]) -> list[str]:
    reasons = [reason_for(p, op) for op in ops if not p.partitions_with(op)]
    if len(ops) == 1:
        return reasons
    both = f"{label(p.graph, ops[0])} and {label(p.graph, ops[1])} are not fused"
    places = (f"{op.name} is in {partition_names(p.partitions_with(op))}" for op in ops)
    return [f"{both}.", *reasons] if reasons else [f"{both}: {' and '.join(places)}."]
