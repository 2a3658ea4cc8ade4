"""Which ops change partition between two groupings of one graph."""

from __future__ import annotations

from collections import Counter

from explorer.partition.grouping import GroupedGraph


def moved_ops(before: GroupedGraph, after: GroupedGraph) -> tuple[str, ...]:
    """The ops that changed place. A partition lives on in the one that keeps most of its ops, whatever its number."""
    places = [
        (new.name, before.partitions_with(old), after.partitions_with(new))
        for old, new in zip(before.graph.ops, after.graph.ops, strict=True)
    ]
    overlaps = Counter((old, new) for _, olds, news in places for old in olds for new in news)
    successor: dict[int, int] = {}
    taken = set()
    for (old, new), _ in overlaps.most_common():
        if old not in successor and new not in taken:
            successor[old] = new
            taken.add(new)
    return tuple(name for name, olds, news in places if {successor.get(old) for old in olds} != set(news))
