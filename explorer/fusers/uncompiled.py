"""Stands in for the fuser in a graph of ops that no fuser is given, because they ran outside Dynamo's graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from explorer.cost.launches import launches_of
from explorer.cost.traffic import partitioned_bytes
from explorer.graph.ops import Graph, label
from explorer.partition.fuser import Labels, Pays, Remedy
from explorer.partition.grouping import Fuser, GroupedGraph, Grouping, Search
from explorer.partition.launch import Launch
from explorer.primitives.support import UNCOMPILED, Verdict
from explorer.progress import Progress
from explorer.step.step import Step
from explorer.wording import listed


def uncompiled(graph: Graph, verdicts: Mapping[fx.Node, Verdict]) -> GroupedGraph:
    return GroupedGraph.without_partitions(graph, verdicts, NoFuser())


@dataclass(frozen=True)
class NoFuser(Fuser):
    name = "none"
    labels = Labels(
        "No fuser", help="", group="", outside="", leftover="", supports={UNCOMPILED: "not compiled"}, setting=""
    )

    @property
    def expression(self) -> str:
        return ""

    def title(self, step: Step) -> str:
        return "in eager"

    def described(self) -> dict[str, Any]:
        return {}

    def group(self, step: Step, earlier: Sequence[Grouping] = (), progress: Progress | None = None) -> Grouping:
        return Grouping(step, self, {name: uncompiled(each, step.verdicts[name]) for name, each in step.graphs.items()})

    def launches(self, p: GroupedGraph) -> Sequence[Launch]:
        return launches_of(p)

    def moved_bytes(self, p: GroupedGraph) -> tuple[int, dict[int, tuple[int, int]]]:
        return partitioned_bytes(p)

    def reason_for(self, p: GroupedGraph, op: fx.Node) -> str:
        return f"{label(p.graph, op)} runs in eager: {p.verdicts[op].reason}."

    def cut_reason(self, p: GroupedGraph, source: int, user: int) -> str:
        return self.reason_for(p, p.primitives.nodes[user].op)

    def why_apart(self, p: GroupedGraph, first: fx.Node, last: fx.Node) -> tuple[list[str], list[fx.Node]]:
        return [], []

    def remedies(self, p: GroupedGraph, search: Search) -> NoFuser:
        return self

    def find(self, ops: Sequence[fx.Node], pays: Pays = lambda _: True) -> Remedy:
        return Remedy("No setting changes that, since torch.compile and our plans get only Dynamo's graphs.")

    def replay(self, p: GroupedGraph) -> list[Any]:
        return []

    def counts(self, p: GroupedGraph) -> str:
        return "not compiled"

    def outline(self, p: GroupedGraph) -> list[str]:
        return [f"eager: {listed(op.name for op in p.graph.ops)}"]

    def primitive_names(self, p: GroupedGraph, op: fx.Node) -> list[str]:
        return []
