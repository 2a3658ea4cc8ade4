"""Settings that give the same partitions, which have the same picture and the same prediction."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from explorer.partition.grouping import GroupedGraph, Grouping


class Twins:
    """Gives the first grouping that runs in the same way, of those that differ only in the main rules."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, GroupedGraph] = {}
        self._groupings: dict[Hashable, Grouping] = {}

    def of(self, grouping: Grouping) -> Grouping:
        """Each graph is matched alone, since a rule may change backward and leave forward as it is."""
        if not grouping.fuser.rules:  # each option gives other graphs
            return grouping
        graphs = {
            name: self._graphs.setdefault((name, frozenset(p.primitives.results), p.partitions), p)
            for name, p in grouping.graphs.items()
        }
        twin = grouping if graphs == grouping.graphs else replace(grouping, graphs=graphs)
        return self._groupings.setdefault(tuple(graphs.values()), twin)
