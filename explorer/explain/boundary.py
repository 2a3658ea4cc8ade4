"""Which ops a user means by a module or a line: those where it meets the other one, or where it is cut."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import fx

from explorer.explain.paths import consumers, reached
from explorer.graph.ops import is_view, kind_name
from explorer.partition.grouping import GroupedGraph

Pair = tuple[fx.Node, fx.Node]


def working_ops(ops: Sequence[fx.Node]) -> list[fx.Node]:
    """Without the views and casts round them, unless there is nothing else."""
    computing = [op for op in ops if not is_view(op)] or ops
    return [op for op in computing if not _only_prepares(op)] or list(computing)


def links(givers: Sequence[fx.Node], takers: Sequence[fx.Node]) -> list[Pair]:
    """Each giver with the takers that read its result, through any views and casts, in running order."""
    wanted, found = set(takers), []
    for giver in givers:
        readers = reached(consumers(giver), lambda op: consumers(op) if op not in wanted and _only_prepares(op) else ())
        found += [(giver, taker) for taker in sorted(readers & wanted)]
    return found


def meetings(first: Sequence[fx.Node], second: Sequence[fx.Node]) -> list[Pair]:
    """The pairs of an op of each where data passes between them, or else the first two that run one after the other."""
    shared = set(first) & set(second)  # where one holds the other, the outer one stands for the rest of it
    first, second = (working_ops([op for op in own if op not in shared] or own) for own in (first, second))
    onward, back = links(first, second), [(taker, giver) for giver, taker in links(second, first)]
    if onward or back:  # in repeated layers it passes both ways, and the earlier way is the one within a layer
        return min(filter(None, (onward, back)), key=lambda pairs: max(pairs[0]))
    ops = set(first)
    a, b = next(pair for pair in pairwise(sorted([*first, *second])) if len(ops.intersection(pair)) == 1)
    return [(a, b) if a in ops else (b, a)]


def are_fused(p: GroupedGraph, a: fx.Node, b: fx.Node) -> bool:
    return not set(p.fused_in(a)).isdisjoint(p.fused_in(b)) or p.fuser.shares_call(p, *sorted((a, b)))


def _only_prepares(op: fx.Node) -> bool:
    return is_view(op) or kind_name(op) == "aten._to_copy"
