"""Our partitioner under one set of rules, as a `Fuser`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import fx

from explorer.cost.fused_work import INTERLEAVING, UNPAIRING
from explorer.cost.launches import launches_of
from explorer.cost.traffic import partitioned_bytes
from explorer.execute.compiled_step import CompiledStep
from explorer.execute.kernel import Options
from explorer.fusers.nvfuser import apart, reasons, replay, views
from explorer.fusers.nvfuser.batches import at_other_batches
from explorer.fusers.nvfuser.checks import check_launches
from explorer.fusers.nvfuser.code import PartitionCode, code_of
from explorer.fusers.nvfuser.partitioner import partition
from explorer.fusers.nvfuser.remedy import RuleSearch
from explorer.fusers.uncompiled import uncompiled
from explorer.graph.ops import Graph, producer
from explorer.measure.experiments import Experiment, time_plan
from explorer.partition.fuser import CodeView, Labels
from explorer.partition.grouping import Fuser, GroupedGraph, Grouping, Search
from explorer.partition.launch import Launch
from explorer.partition.rules import OP_SETS, VIEW_RULES, Rules, settings_of
from explorer.primitives.support import NONE, Verdict
from explorer.primitives.table import NVFUSER, NVPRIMS
from explorer.progress import Progress
from explorer.results.timings import Timings
from explorer.step.step import Step
from explorer.wording import counted, listed

_MAX_LINES = 8


@dataclass(frozen=True)
class NvFuser(Fuser):
    settings: Rules

    name = "nvfuser"
    labels = Labels(
        title="nvFuser",
        help="",
        group="partition",
        outside="eager",
        leftover="eager",
        supports={NVPRIMS: "nvprims", NVFUSER: "nvFuser only", NONE: "unsupported"},
        setting="rule",
    )
    has_replay = True
    interleaving_passes = UNPAIRING + INTERLEAVING

    @property
    def rules(self) -> Rules:
        return self.settings

    def with_rules(self, rules: Rules) -> NvFuser:
        return NvFuser(rules)

    def variants(self) -> list[NvFuser]:
        def distance(other: Rules) -> int:
            return (other.ops != own.ops) + (other.single_op != own.single_op) + (other.views != own.views)

        own, choices = self.rules, itertools.product(OP_SETS, (False, True), VIEW_RULES)
        others = (replace(own, ops=ops, single_op=single_op, views=views) for ops, single_op, views in choices)
        return [NvFuser(rules) for rules in sorted(others, key=distance)]

    @property
    def expression(self) -> str:
        return f"explorer.{self.rules!r}"

    def title(self, step: Step) -> str:
        return f"under {self.rules!r}"

    def described(self) -> dict[str, Any]:
        return {"rules": settings_of(self.rules)}

    def group(self, step: Step, earlier: Sequence[Grouping] = (), progress: Progress | None = None) -> Grouping:
        known = [p for grouping in earlier for p in grouping.graphs.values()]
        graphs = {name: self.group_graph(graph, step.verdicts[name], known) for name, graph in step.graphs.items()}
        return Grouping(step, self, graphs)

    def group_graph(
        self, graph: Graph, verdicts: Mapping[fx.Node, Verdict], earlier: Iterable[GroupedGraph] = ()
    ) -> GroupedGraph:
        return partition(graph, verdicts, self, earlier) if graph.is_compiled else uncompiled(graph, verdicts)

    def launches(self, p: GroupedGraph) -> Sequence[Launch]:
        return launches_of(p)

    def side_launches(self, p: GroupedGraph) -> Sequence[Launch]:
        return check_launches(p)

    def moved_bytes(self, p: GroupedGraph) -> tuple[int, dict[int, tuple[int, int]]]:
        return partitioned_bytes(p)

    def reason_for(self, p: GroupedGraph, op: fx.Node) -> str:
        return reasons.reason_for(p, op)

    def cut_reason(self, p: GroupedGraph, source: int, user: int) -> str:
        if (op := p.primitives.nodes[user].op) is producer(p.primitives.nodes[source].op):
            return reasons.reason_for(p, op)
        return reasons.edge_reason(p, source, user)

    def why_apart(self, p: GroupedGraph, first: fx.Node, last: fx.Node) -> tuple[list[str], list[fx.Node]]:
        return apart.why_apart(p, first, last)

    def remedies(self, p: GroupedGraph, search: Search) -> RuleSearch:
        return RuleSearch(p, search)

    def replay(self, p: GroupedGraph) -> list[replay.ReplayStep]:
        return replay.replay(p)

    def counts(self, p: GroupedGraph) -> str:
        return f"{counted(len(p.partitions), 'partition')} + {len(_eager_ops(p)):,} eager"

    def outline(self, p: GroupedGraph) -> list[str]:
        lines = [f"P{id_}: {listed(op.name for op in ops)}" for id_, ops in enumerate(p.partition_ops[:_MAX_LINES])]
        if len(p.partitions) > _MAX_LINES:
            lines.append(f"and {counted(len(p.partitions) - _MAX_LINES, 'more partition')}")
        if eager := _eager_ops(p):
            lines.append(f"eager: {listed(op.name for op in eager)}")
        return lines

    def primitive_names(self, p: GroupedGraph, op: fx.Node) -> list[str]:
        return reasons.primitive_names(p, op)

    def saving_note(self, step: Step) -> str:
        if step.subject.recompute:
            return "Backward recomputes what is cheap; recompute=False saves that too."
        return "None is recomputed."

    def view_names(self, p: GroupedGraph, partition: int) -> list[str]:
        return list(views.NAMES)

    def code_views(
        self, grouping: Grouping, graph: str, partition: int, timings: Timings | None
    ) -> dict[str, CodeView]:
        return views.code_views(grouping, graph, partition, timings)

    def inspect(self, grouping: Grouping, graph: str, partition: int) -> PartitionCode:
        return code_of(grouping.graphs[graph], partition, cache(partial(at_other_batches, grouping)))

    def compile(self, grouping: Grouping, options: Options) -> CompiledStep:
        return CompiledStep(grouping, options)

    def timing(self, grouping: Grouping) -> Experiment:
        return partial(time_plan, self, grouping.content)


def _eager_ops(p: GroupedGraph) -> list[fx.Node]:
    fused = {op for ops in p.partition_ops for op in ops}
    return [op for op in p.graph.ops if op not in fused]
