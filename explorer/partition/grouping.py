"""What runs together: the one value that is drawn, explained, compiled and timed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from explorer.capture.breaks import Break
from explorer.graph.ops import Graph, digest
from explorer.partition.decisions import Log
from explorer.partition.rules import Rules
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.support import Verdict

Partitions = tuple[tuple[int, ...], ...]  # node numbers
Content = Mapping[str, tuple[frozenset[str], Partitions]]  # by a graph's fingerprint: its lowered ops and partitions


@dataclass(frozen=True, eq=False)
class GroupedGraph:
    """A node lies in one partition or in none. An op has a node for each of its parts, so it may lie in several."""

    primitives: PrimitiveGraph
    verdicts: Mapping[fx.Node, Verdict]
    rules: Rules
    partitions: Partitions
    log: Log = field(default_factory=Log)

    @property
    def graph(self) -> Graph:
        return self.primitives.graph

    @cached_property
    def partition_of(self) -> dict[int, int]:
        return {number: partition for partition, members in enumerate(self.partitions) for number in members}

    @cached_property
    def partition_ops(self) -> tuple[list[fx.Node], ...]:
        return tuple(self.ops_in(members) for members in self.partitions)

    def partitions_with(self, op: fx.Node) -> list[int]:
        return sorted({self.partition_of[n] for n in self.primitives.members[op] if n in self.partition_of})

    def ops_in(self, numbers: Iterable[int]) -> list[fx.Node]:
        return list(dict.fromkeys(self.primitives.nodes[number].op for number in sorted(numbers)))

    def part_name(self, number: int) -> str:
        """A name for a node that does not depend on which other ops were lowered."""
        op = self.primitives.nodes[number].op
        return f"{op.name}.{number - self.primitives.members[op].start}"


@dataclass(frozen=True, eq=False)
class Grouping:
    """All of a program's graphs, grouped."""

    name: str
    fingerprint: str  # of the graphs
    rules: Rules
    graphs: Mapping[str, GroupedGraph]
    breaks: tuple[Break, ...] = ()

    @cached_property
    def digest(self) -> str:
        """Equal where the same ops run in the same partitions, under any rules and in any process."""
        graphs = self.graphs.items()
        lines = (" ".join([name, *map(p.part_name, members)]) for name, p in graphs for members in p.partitions)
        return digest([self.fingerprint, *lines])

    @cached_property
    def content(self) -> Content:
        """What another capture of the same graphs needs to run this grouping. It can be pickled."""
        graphs = self.graphs.values()
        return {p.graph.fingerprint: (frozenset(op.name for op in p.primitives.results), p.partitions) for p in graphs}
