"""One graph of one plan, with what the picture and the panels both need computed once."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from torch import fx

from explorer.measure.timings import PartitionTiming, Row, Timings
from explorer.partition.cuts import Cut, cuts
from explorer.partition.replay import ReplayStep, replay
from explorer.partition.rules import settings_of
from explorer.view.flow import Flow
from explorer.view.outline import Outline

if TYPE_CHECKING:
    from explorer.plan import Plan


class Survey:
    def __init__(self, plan: Plan, graph: str, timings: Timings | None = None) -> None:
        self.plan, self.name = plan, graph
        self.partitioning = plan._partitionings[graph]
        self.graph = self.partitioning.graph
        self.attach(timings)

    def attach(self, timings: Timings | None) -> None:
        """Take the latest row that ran these rules, if there is one."""
        settings = settings_of(self.plan.rules)
        self.timings = timings
        self.row: Row | None = next((r for r in reversed(timings.rows if timings else ()) if r.rules == settings), None)
        ran = self.row.partitions if self.row else ()
        self.measured: dict[int, PartitionTiming] = {part.id: part for part in ran if part.graph == self.name}

    @cached_property
    def outline(self) -> Outline:
        return Outline(Flow(self.partitioning, self.plan._partitionings["forward"]))

    @cached_property
    def ops(self) -> dict[str, fx.Node]:
        return {op.name: op for op in self.graph.ops}

    @cached_property
    def cuts(self) -> list[Cut]:
        return cuts(self.partitioning)

    @cached_property
    def steps(self) -> list[ReplayStep]:
        return replay(self.partitioning)

    def seconds(self, partition: int | None) -> float | None:
        return self.measured[partition].seconds if partition in self.measured else None

    def fell_back(self, partition: int | None) -> bool:
        return partition in self.measured and self.measured[partition].status == "fallback"
