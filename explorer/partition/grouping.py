"""What runs together: the one value that is drawn, explained, compiled and timed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.graph.ops import Graph, digest
from explorer.graph.runs import Run
from explorer.partition import fuser as interface
from explorer.partition.padding import Padding, paddings
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.support import LIBRARY, Verdict
from explorer.step.step import Step

Partitions = tuple[tuple[int, ...], ...]  # node numbers
# By a graph's fingerprint: its lowered ops, its partitions, and how many of its nodes are inputs.
Content = Mapping[str, tuple[frozenset[str], Partitions, int]]


@dataclass(frozen=True, eq=False)
class GroupedGraph:
    """One graph with its partitions.

    A node lies in one partition or in none. An op has a node for each of its parts, so it may lie in several.

    log: what the fuser wrote down as it worked, which only it reads.
    unfused: the graph as it was captured, if the fuser has rewritten it.
    removed: the ops that the fuser took out, each with a word for the picture.
    recomputed: the nodes whose value another kernel works out too.
    """

    primitives: PrimitiveGraph
    verdicts: Mapping[fx.Node, Verdict]
    fuser: Fuser
    partitions: Partitions
    log: Any = None
    unfused: GroupedGraph | None = None
    removed: Mapping[fx.Node, str] = field(default_factory=dict)
    recomputed: frozenset[int] = frozenset()

    @classmethod
    def without_partitions(cls, graph: Graph, verdicts: Mapping[fx.Node, Verdict], fuser: Fuser) -> GroupedGraph:
        return cls(PrimitiveGraph(graph, {}), verdicts, fuser, ())

    @property
    def graph(self) -> Graph:
        return self.primitives.graph

    @cached_property
    def partition_of(self) -> dict[int, int]:
        return {number: partition for partition, members in enumerate(self.partitions) for number in members}

    @cached_property
    def partition_ops(self) -> tuple[list[fx.Node], ...]:
        return tuple(self.ops_in(members) for members in self.partitions)

    @cached_property
    def padded(self) -> dict[fx.Node, Padding]:
        return paddings(self.graph, self.fuser.rules)

    @cached_property
    def _places(self) -> dict[fx.Node, tuple[int, ...]]:
        """The partitions of each op."""
        places: dict[fx.Node, tuple[int, ...]] = dict.fromkeys(self.graph.nodes, ())
        for id_, ops in enumerate(self.partition_ops):
            for op in ops:
                places[op] += (id_,)
        return places

    def partitions_with(self, op: fx.Node) -> tuple[int, ...]:
        return self._places[op]

    def fused_in(self, op: fx.Node) -> tuple[int, ...]:
        """The partitions that compute `op`. A library call has none, though a kernel may add its bias for it."""
        return () if self.verdicts[op].support == LIBRARY else self.partitions_with(op)

    def is_recomputed(self, op: fx.Node, partition: int) -> bool:
        """Whether all that the partition computes of the op, another computes too."""
        nodes = self.primitives.nodes
        own = [n for n in self.primitives.members[op] if self.partition_of.get(n) == partition and not nodes[n].is_view]
        return bool(own) and self.recomputed.issuperset(own)

    def ops_in(self, numbers: Iterable[int]) -> list[fx.Node]:
        return sorted({self.primitives.nodes[number].op for number in numbers})

    def part_name(self, number: int) -> str:
        """A name for a node that does not depend on which other ops were lowered."""
        op = self.primitives.nodes[number].op
        return f"{op.name}.{number - self.primitives.members[op][0]}"

    def partition_named(self, name: object) -> int:
        """The number of the partition that a user calls 0 or "P0"."""
        count = len(self.partitions)
        text = str(name).strip().upper().removeprefix("P")
        if not (text.isdecimal() and int(text) < count):
            has = f"P0 to P{count - 1}" if count > 1 else "only P0" if count else "none"
            raise ExplorerError(f"There is no partition {name!r}: the {self.graph.name} graph has {has}.")
        return int(text)


@dataclass(frozen=True, eq=False)
class Grouping:
    """All of a step's graphs, grouped."""

    step: Step
    fuser: Fuser
    graphs: Mapping[str, GroupedGraph]

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def fingerprint(self) -> str:
        return self.step.fingerprint

    @property
    def breaks(self) -> tuple[Break, ...]:
        return self.step.breaks

    @property
    def card(self) -> Card | None:
        return self.step.card

    @property
    def runs(self) -> tuple[Run, ...]:
        return self.step.runs

    @property
    def title(self) -> str:
        return self.fuser.title(self.step)

    @cached_property
    def digest(self) -> str:
        """Equal where the same ops run in the same partitions, under any rules and in any process."""
        graphs = self.graphs.items()
        lines = (" ".join([name, *map(p.part_name, members)]) for name, p in graphs for members in p.partitions)
        padded = (f"{name} pads {op.name}" for name, p in graphs for op in p.padded)
        return digest([self.fingerprint, *lines, *padded, *self.fuser.digest_lines()])

    @cached_property
    def content(self) -> Content:
        """What another capture of the same graphs needs to run this grouping. It can be pickled."""
        return {
            p.graph.fingerprint: (frozenset(op.name for op in p.primitives.results), p.partitions, len(p.graph.inputs))
            for p in self.graphs.values()
            if p.graph.is_compiled
        }


Fuser = interface.Fuser[GroupedGraph, Grouping]
Search = interface.Search[GroupedGraph]


def carried(graph: Graph, verdicts: Mapping[fx.Node, Verdict], fuser: Fuser, content: Content) -> GroupedGraph:
    """The partitions that `content` has for a graph, to be run. Only a graph that it has never seen is grouped."""
    if not graph.is_compiled or graph.fingerprint not in content:
        return fuser.group_graph(graph, verdicts)
    ops, partitions, inputs = content[graph.fingerprint]
    shift = len(graph.inputs) - inputs  # a fingerprint leaves out the inputs that no op uses
    partitions = tuple(tuple(number + shift for number in members) for members in partitions)
    primitives = PrimitiveGraph(graph, {op: verdict for op, verdict in verdicts.items() if op.name in ops})
    return GroupedGraph(primitives, verdicts, fuser, partitions)
