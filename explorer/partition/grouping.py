"""What runs together: the one value that is drawn, explained, compiled and timed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.graph.cards import Card
from explorer.graph.ops import Graph, digest
from explorer.graph.runs import Run
from explorer.partition.decisions import InductorLog, Log
from explorer.partition.inductor_options import Options, as_arguments
from explorer.partition.rules import Rules
from explorer.primitives.graph import PrimitiveGraph
from explorer.primitives.support import Verdict
from explorer.step.step import Step

GENERATED, LIBRARY, NO_KERNEL = "generated", "library", "free"  # the `support` of an op under Inductor
Partitions = tuple[tuple[int, ...], ...]  # node numbers
# By a graph's fingerprint: its lowered ops, its partitions, and how many of its nodes are inputs.
Content = Mapping[str, tuple[frozenset[str], Partitions, int]]


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel that a fuser generated, which is a partition, or else its call of a library.

    kind: "pointwise", "reduction", "scan", "sort", "foreach" or "library".
    sizes: how many results it loops over, and for a reduction how many values go into each.
    """

    numbers: tuple[int, ...]
    partition: int | None
    kind: str
    name: str
    sizes: tuple[int, ...]
    bytes: int
    has_lowering: bool  # if not, the library call is the only way that the fuser knows
    language: str
    source: str | None
    role: str = ""  # for a library call that only serves a kernel, what it does
    call: fx.Node | None = None  # a library call as the fuser has it, perhaps padded or rewritten
    is_channels_last: bool = False

    @property
    def shape(self) -> str:
        """`pointwise over 4,096`, or `reduction of 64 × 512`."""
        sizes = " × ".join(f"{size:,}" for size in self.sizes)
        return f"{self.kind} {'over' if self.kind == 'pointwise' else 'of'} {sizes}" if sizes else self.kind


@dataclass(frozen=True, eq=False)
class GroupedGraph:
    """A node lies in one partition or in none. An op has a node for each of its parts, so it may lie in several.

    A fuser that schedules the whole graph gives its `launches`, in order. Its graph may differ from the captured one,
    which is then in `unfused`.
    """

    primitives: PrimitiveGraph
    verdicts: Mapping[fx.Node, Verdict]
    rules: Rules
    partitions: Partitions
    log: Log = field(default_factory=Log)
    launches: tuple[Launch, ...] | None = None
    unfused: GroupedGraph | None = None
    inductor: InductorLog | None = None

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

    def fused_in(self, op: fx.Node) -> list[int]:
        """None for a library call, though a kernel may add its bias or copy an operand for it."""
        return [] if self.verdicts[op].support == LIBRARY else self.partitions_with(op)

    def is_removed(self, op: fx.Node) -> bool:
        return self.inductor is not None and op in self.inductor.removed

    def is_recomputed(self, op: fx.Node, partition: int) -> bool:
        """Whether all that the partition computes of the op, another computes too."""
        nodes = self.primitives.nodes
        own = [n for n in self.primitives.members[op] if self.partition_of.get(n) == partition and not nodes[n].is_view]
        return self.inductor is not None and bool(own) and self.inductor.recomputed.issuperset(own)

    def ops_in(self, numbers: Iterable[int]) -> list[fx.Node]:
        return sorted({self.primitives.nodes[number].op for number in numbers})

    def part_name(self, number: int) -> str:
        """A name for a node that does not depend on which other ops were lowered."""
        op = self.primitives.nodes[number].op
        return f"{op.name}.{number - self.primitives.members[op][0]}"


@dataclass(frozen=True, eq=False)
class Grouping:
    """All of a program's graphs, grouped."""

    step: Step
    rules: Rules
    graphs: Mapping[str, GroupedGraph]
    inductor: Options | None = None  # where Inductor made it, the settings that differ. `rules` then mean nothing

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
        """Who made it, and how."""
        if self.inductor is None:
            return f"under {self.rules!r}"
        device = self.step.device.type
        target = f"the {self.card}" if self.card else "the CPU" if device == "cpu" else device
        options = f", with {as_arguments(self.inductor)}" if self.inductor else ""
        return f"by Inductor {torch.__version__} for {target}{options}"

    @cached_property
    def digest(self) -> str:
        """Equal where the same ops run in the same partitions, under any rules and in any process."""
        graphs = self.graphs.items()
        lines = (" ".join([name, *map(p.part_name, members)]) for name, p in graphs for members in p.partitions)
        return digest([self.fingerprint, *lines, *([] if self.inductor is None else [repr(self.inductor)])])

    @cached_property
    def content(self) -> Content:
        """What another capture of the same graphs needs to run this grouping. It can be pickled."""
        return {
            p.graph.fingerprint: (frozenset(op.name for op in p.primitives.results), p.partitions, len(p.graph.inputs))
            for p in self.graphs.values()
            if p.graph.is_compiled
        }
