"""One graph of a grouping, with the run that timed it. What the picture and the panels share is worked out once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.explain.cuts import Crossing, Cut, crossings, cuts
from explorer.explain.sequence import Pair, running_order
from explorer.partition.grouping import Grouping
from explorer.results.timings import Timings
from explorer.results.values import PartitionTiming, Row
from explorer.trace.measured import Measured
from explorer.view.graph.flow import Flow
from explorer.view.graph.outline import Outline


class ShownGraph:
    def __init__(
        self,
        grouping: Grouping,
        graph: str,
        timings: Timings | None = None,
        traces: Callable[[], Sequence[Measured]] = tuple,
    ) -> None:
        """`traces` places those that fit the grouping, which takes a while."""
        self.grouping, self.name = grouping, graph
        self.partitioning = grouping.graphs[graph]
        self.graph = self.partitioning.graph
        self.forward = grouping.graphs[self.graph.forward_name]
        self.timings, self.traces = timings, traces
        rows = reversed(timings.rows if timings else ())
        self.row: Row | None = next((row for row in rows if row.grouping == grouping.digest), None)
        ran = self.row.partitions if self.row else ()
        self.measured: dict[int, PartitionTiming] = {part.id: part for part in ran if part.graph == self.name}

    @property
    def own_timings(self) -> Timings | None:
        """Eager and the row that timed this grouping."""
        return replace(self.timings, rows=(self.timings.eager, self.row)) if self.timings and self.row else None

    @cached_property
    def outline(self) -> Outline:
        return Outline(Flow(self.partitioning, self.forward))

    @cached_property
    def ops(self) -> dict[str, fx.Node]:
        return {op.name: op for op in self.graph.ops}

    @cached_property
    def cuts(self) -> list[Cut]:
        return cuts(self.partitioning)

    @cached_property
    def crossings(self) -> dict[tuple[int, fx.Node, int | None], list[Crossing]]:
        """By the value, and the op and partition that read it."""
        p = self.partitioning
        found: dict[tuple[int, fx.Node, int | None], list[Crossing]] = {}
        for crossing in crossings(p):
            value, user = crossing.edge
            found.setdefault((value, p.primitives.nodes[user].op, p.partition_of.get(user)), []).append(crossing)
        return found

    @cached_property
    def order(self) -> list[Pair | Break]:
        return running_order((p.graph for p in self.grouping.graphs.values()), self.grouping.breaks)

    @property
    def scope(self) -> str:
        """What a figure for the whole plan covers, where that is more than this graph."""
        count = len(self.grouping.graphs)
        is_one_pair = sum(not isinstance(item, Break) for item in self.order) == 1
        return "" if count == 1 else "forward + backward" if is_one_pair else f"all {count} graphs"

    @cached_property
    def steps(self) -> list[Any]:
        return self.partitioning.fuser.replay(self.partitioning)

    def seconds(self, partition: int | None) -> float | None:
        return self.measured[partition].seconds if partition in self.measured else None

    def fell_back(self, partition: int | None) -> bool:
        return partition in self.measured and self.measured[partition].status == "fallback"
