"""What a plan, or eager, should launch in one step, as plain values that a trace is held against."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from explorer.cost.groups import Group, launches_in
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.trace.events import Shapes
from explorer.trace.names import COMMUNICATION


class Expected(NamedTuple):
    """One run of a group.

    name: an op's, such as "aten.mm", or a generated kernel's.
    shapes: those of an op's operands that have any dimensions.
    loop_size: how many values a generated kernel goes through.
    seconds, kernels: as predicted.
    """

    group: Group
    name: str
    kind: str
    shapes: Shapes
    loop_size: float | None
    seconds: float
    kernels: int

    @property
    def is_library(self) -> bool:
        """Whether its time goes by more than its bytes. Any version of torch runs those in much the same order."""
        return self.kind not in ("eager", "fused")


def expected_of(grouping: Grouping, pricing: Pricing, in_eager: Container[str] = ()) -> list[Expected]:
    """In running order, without what launches no kernel. The graphs named `in_eager` have eager's launches."""
    by_graph = {name: _in_graph(p, pricing, name in in_eager) for name, p in grouping.graphs.items()}
    return [each for run in grouping.runs for each in by_graph[run.graph] if each.kernels]


def _in_graph(p: GroupedGraph, pricing: Pricing, eager: bool) -> list[Expected]:
    if eager:
        return [_expected(each) for each in priced_eager(p, pricing)]
    found = []
    for launch, each in zip(launches_in(p), priced(p, pricing), strict=False):  # the rest run no op of the program's
        if launch.partition is None:
            found.append(_expected(each, ".".join(launch.name.split(".")[:2])))
        else:
            found.append(_expected(each, p.fuser.kernel_name(p, launch.partition), launch.loop_size))
    return found


def _expected(each: Priced, name: str = "", loop_size: float | None = None) -> Expected:
    shapes: Shapes = ()
    if isinstance(each.subject, OpCall):
        name, shapes = each.subject.kind, tuple(spec.shape for spec in each.subject.operands if spec.shape)
    kind = COMMUNICATION if each.unpriced and each.unpriced.kind == "collective" else each.group.kind
    return Expected(each.group, name, kind, shapes, loop_size, each.seconds, each.kernels)
