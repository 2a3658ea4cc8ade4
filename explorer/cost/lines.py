"""Predicted kernel time by source line, in eager and under a plan.

A kernel that holds ops of several lines is shared among them in proportion to its ops' predicted times in eager,
so they all gain alike, and what backward recomputes counts for the ops that need it. Every kernel is counted once,
and the lines add up to the prediction's totals.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import fx

from explorer.cost.eager_side import eager_side
from explorer.cost.groups import Group
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.cost.traffic import as_eager
from explorer.graph.modules import merged_modules
from explorer.graph.ops import Graph, is_view
from explorer.graph.origin import Origin
from explorer.partition.grouping import Grouping

_NO_TIME = 1e-12  # for an op that eager does not run, so that a kernel of only such ops is still shared


class Share(NamedTuple):
    """The part of one group that one line of one module accounts for.

    ops: the names of that line's ops in the group.
    fraction: of the group's time. A group's fractions add up to 1.
    calls: how often the step runs the group in this pass.
    """

    priced: Priced
    origin: Origin | None
    ops: tuple[str, ...]
    fraction: float
    is_backward: bool
    calls: int

    @property
    def group(self) -> Group:
        return self.priced.group

    @property
    def seconds(self) -> float:
        return self.priced.seconds * self.fraction * self.calls


class Seconds(NamedTuple):
    """`forward` is all that runs outside a backward pass, so it has the optimizer's update."""

    forward: float
    backward: float

    @classmethod
    def of(cls, shares: Iterable[Share]) -> Seconds:
        passes = [0.0, 0.0]
        for share in shares:
            passes[share.is_backward] += share.seconds
        return cls(*passes)

    @property
    def total(self) -> float:
        return self.forward + self.backward


@dataclass(frozen=True, eq=False)
class Line:
    """One source line, over every module and graph that runs it.

    origin: its place, with no module. None for the work that no line asked for, such as a write-back.
    shares, eager_shares: the groups that it lands in under the plan, and in eager, in running order.
    """

    origin: Origin | None
    shares: list[Share] = field(default_factory=list)
    eager_shares: list[Share] = field(default_factory=list)

    @property
    def plan(self) -> Seconds:
        return Seconds.of(self.shares)

    @property
    def eager(self) -> Seconds:
        return Seconds.of(self.eager_shares)

    @property
    def modules(self) -> list[str]:
        """Such as `layers.0–31.mlp ×32`."""
        origins = (share.origin for share in self.shares or self.eager_shares)
        return list(merged_modules(origin.module for origin in origins if origin))

    @property
    def path(self) -> str:
        return self.origin.path if self.origin else "no source line"


def lines_of(grouping: Grouping, pricing: Pricing) -> list[Line]:
    """Every line that launches something in eager or under the plan, in the order that the plan first reaches them."""
    return by_line(shares_of(grouping, pricing), shares_of(grouping, pricing, eager=True))


def by_line(shares: Iterable[Share], eager_shares: Iterable[Share] = ()) -> list[Line]:
    lines: dict[Origin | None, Line] = {}

    def line_with(share: Share) -> Line:
        place = share.origin and replace(share.origin, module="")
        return lines.setdefault(place, Line(place))

    for share in shares:
        line_with(share).shares.append(share)
    for share in eager_shares:
        line_with(share).eager_shares.append(share)
    return list(lines.values())


def shares_of(grouping: Grouping, pricing: Pricing, *, eager: bool = False) -> Iterator[Share]:
    """Each group of the plan, or of eager, shared among its lines."""
    grouping = eager_side(grouping) if eager else grouping
    calls = Counter(run.graph for run in grouping.runs)
    backward_calls = _backward_calls(grouping)
    for name, p in grouping.graphs.items():
        graph = as_eager(p).graph if eager else p.graph
        alone = {op.name: each.seconds for each in priced_eager(p, pricing) for op in each.ops}
        for each in priced_eager(p, pricing) if eager else priced(p, pricing):
            first = each.ops[0].name if each.ops else ""
            backward = calls[name] if graph.is_backward else backward_calls[name, first]
            for origin, ops, fraction in _parts(graph, each.ops, alone):
                for is_backward, count in ((False, calls[name] - backward), (True, backward)):
                    if count:
                        yield Share(each, origin, ops, fraction, is_backward, count)


def line_of(graph: Graph, op: fx.Node) -> Origin | None:
    """The origin that an op's time counts for."""
    origin = graph.origins.get(op.name)
    return origin.outside_torch() if origin and origin.line else None


def _backward_calls(grouping: Grouping) -> Counter[tuple[str, str]]:
    """How often each op of an uncompiled graph runs in a backward pass. Such a graph may hold both passes."""
    return Counter(
        (run.graph, op.name)
        for run in grouping.runs
        if run.backward_ticks
        for op, tick in zip(grouping.graphs[run.graph].graph.ops, run.ticks, strict=True)
        if tick in run.backward_ticks
    )


def _parts(
    graph: Graph, ops: list[fx.Node], alone: dict[str, float]
) -> Iterator[tuple[Origin | None, tuple[str, ...], float]]:
    """A group's ops by origin and callers, each with its fraction of the group."""
    weights: dict[tuple[Origin | None, object], dict[str, float]] = defaultdict(dict)
    for op in [op for op in ops if not is_view(op)] or ops:
        origin = line_of(graph, op)
        weights[(origin, origin.callers) if origin else (None, ())][op.name] = alone.get(op.name) or _NO_TIME
    total = sum(sum(own.values()) for own in weights.values())
    for (origin, _), own in weights.items():
        yield origin, tuple(own), sum(own.values()) / total
    if not ops:
        yield None, (), 1.0
