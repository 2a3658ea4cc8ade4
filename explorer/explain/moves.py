"""Which ops change partition between two groupings of one graph."""

from __future__ import annotations

from collections import Counter
from itertools import product

from explorer.partition.grouping import GroupedGraph
from explorer.remembered import remembered


def moved_ops(before: GroupedGraph, after: GroupedGraph) -> tuple[str, ...]:
    """The ops that changed place. A partition lives on in the one that keeps most of its ops, whatever its number."""
    places = list(zip(_places(before), _places(after), strict=True))
    counts = Counter(places)
    overlaps: Counter[tuple[int, int]] = Counter()
    for (olds, news), count in counts.items():
        for pair in product(olds, news):
            overlaps[pair] += count
    successor: dict[int, int] = {}
    taken = set()
    for (old, new), _ in overlaps.most_common():
        if old not in successor and new not in taken:
            successor[old] = new
            taken.add(new)
    moves = {(olds, news) for olds, news in counts if set(map(successor.get, olds)) != set(news)}
    return tuple(op.name for op, place in zip(after.graph.ops, places, strict=True) if place in moves)


@remembered
def _places(p: GroupedGraph) -> list[tuple[int, ...]]:
    """The partitions of each op. A search for a remedy compares one grouping with many."""
    return list(map(p.partitions_with, p.graph.ops))
