"""The program that advice is for, priced, with the look-ups that the patterns share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.libraries import users_own
from explorer.cost.dataflow import is_gradient
from explorer.cost.eager_side import eager_side
from explorer.cost.fused_work import Body
from explorer.cost.memory_use import MemoryUse
from explorer.cost.op_call import OpCall
from explorer.cost.peak import memory_use
from explorer.cost.prediction import limit_of
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.cost.timeline import Event, events_of, step_seconds
from explorer.cost.traffic import as_eager
from explorer.graph.cards import Card
from explorer.graph.ops import GRADIENT_OF, Graph, kind_name
from explorer.graph.origin import Origin, is_torchs
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.step.usage import Usage

ROUNDING = "Results change only by rounding."
WAITING = 1.1  # a step this much longer than its kernels has the GPU waiting
_CURED_FROM_OUTSIDE = (
    "optimizer",
    "batch upload",
    "autocast",
    "tf32",
    "channels_last",
)  # of a library that runs them


class Saving(NamedTuple):
    group: Priced
    seconds: float  # for each run of its graph


@dataclass(frozen=True, eq=False)
class PricedPlan:
    """A grouping as it runs or, with `is_eager`, the same step as eager runs it."""

    grouping: Grouping
    pricing: Pricing
    is_eager: bool = False

    @property
    def usage(self) -> Usage:
        return self.grouping.step.usage

    @property
    def card(self) -> Card:
        return self.pricing.calibration.card

    @cached_property
    def other_side(self) -> PricedPlan:
        """The plan for eager, and eager for the plan."""
        return replace(self, is_eager=not self.is_eager)

    @cached_property
    def side(self) -> Grouping:
        """The grouping whose graphs and runs these are."""
        return eager_side(self.grouping) if self.is_eager else self.grouping

    @cached_property
    def graphs(self) -> dict[str, GroupedGraph]:
        return {name: as_eager(p) if self.is_eager else p for name, p in self.side.graphs.items()}

    @cached_property
    def groups(self) -> list[Priced]:
        price = priced_eager if self.is_eager else priced
        return [each for p in self.side.graphs.values() for each in price(p, self.pricing)]

    @cached_property
    def seconds(self) -> float:
        """Its kernel time."""
        return self.total(self.in_full(self.groups))

    @cached_property
    def events(self) -> list[Event]:
        return events_of(self.grouping, self.pricing, self.is_eager)

    @cached_property
    def wall(self) -> float:
        return step_seconds(self.events)

    @property
    def is_host_bound(self) -> bool:
        return limit_of(self.events) == "host"

    @property
    def is_launch_bound(self) -> bool:
        """Whether the host would keep the GPU waiting even if it never waited itself."""
        return sum(event.host for event in self.events) > WAITING * sum(event.gpu for event in self.events)

    @property
    def memory(self) -> MemoryUse:
        return memory_use(self.side, self.pricing, eager=self.is_eager)

    @property
    def forward_graphs(self) -> list[Graph]:
        """Those that may hold ops of a forward pass."""
        return [p.graph for p in self.graphs.values() if not p.graph.is_backward]

    def forward_ops(self) -> Iterator[tuple[Graph, fx.Node]]:
        return ((graph, op) for graph in self.forward_graphs for op in graph.ops if not is_gradient(op))

    def graph_of(self, each: Priced) -> Graph:
        return self.graphs[each.group.graph].graph

    def is_backward(self, each: Priced) -> bool:
        return self.graph_of(each).is_backward or any(map(is_gradient, each.ops))

    def calls(self, *kinds: str) -> Iterator[tuple[Priced, OpCall]]:
        """The groups of these kinds that are one op on the GPU."""
        for each in self.groups:
            if each.group.kind in kinds and isinstance(each.subject, OpCall) and each.subject.results and each.kernels:
                yield each, each.subject

    def forward_calls(self, *kinds: str) -> Iterator[tuple[Priced, OpCall]]:
        return ((each, call) for each, call in self.calls(*kinds) if each.ops and not self.is_backward(each))

    def groups_with(self, graph: Graph, ops: Iterable[fx.Node], *, backward: bool = True) -> list[Priced]:
        """Those that run `ops`, and those that differentiate them."""
        sides = (False, True) if backward else (graph.is_backward,)
        names = {_forward_name(graph, op) if backward else op.name for op in ops}
        keys = ((graph.forward_name, side, name, backward) for side in sides for name in sorted(names))
        return list(dict.fromkeys(each for key in keys for each in self._index.get(key, ())))

    def is_attentions_own(self, graph: Graph, op: fx.Node) -> bool:
        """Whether scaled_dot_product_attention ran it, on the path that works in float32 with no fused kernel."""
        return graph.origins.get(op.name) in self._attention_lines

    def saving(self, each: Priced, instead: OpCall | Body) -> Saving:
        return Saving(each, each.seconds - self.pricing.seconds(instead))

    def in_full(self, groups: Iterable[Priced]) -> list[Saving]:
        """What it saves not to run them."""
        return [Saving(each, each.seconds) for each in groups]

    def total(self, savings: Iterable[Saving]) -> float:
        """For one call of the program."""
        return sum(gain * self.graph_of(each).calls for each, gain in savings)

    def streaming(self, nbytes: float) -> float:
        """The time of a plain fused kernel."""
        return self.pricing.seconds(Body((), (), (), nbytes))

    def origin(self, graph: Graph, ops: Iterable[fx.Node]) -> Origin | None:
        return next((graph.origins[op.name] for op in ops if op.name in graph.origins), None)

    def line(self, graph: Graph, ops: Iterable[fx.Node]) -> Origin | None:
        """The origin with no module, so that it is the same in every layer."""
        origin = self.origin(graph, ops)
        return origin and replace(origin, module="")

    def first_line(self) -> Origin | None:
        """The user's line where the work starts: the place for advice about all of the step."""
        if self.usage.call:
            return self.usage.call
        groups = sorted(self.groups, key=lambda each: each.group.kind in ("eager", "fused"))
        return users_own(next(filter(None, (self.line(self.graph_of(each), each.ops) for each in groups)), None))

    def advice(self, pattern: str, savings: Collection[Saving], text: str, numbers: str, **fields: Any) -> Advice:
        """It points to the forward group that gains most, unless it is told a line to be `at`."""
        lead = max(savings, key=lambda saving: (not self.is_backward(saving.group), saving.seconds)).group
        at = fields.pop("at", None) or self.origin(self.graph_of(lead), lead.ops)
        return self.advice_at(at, pattern, text, self.total(savings), numbers=numbers, **fields)

    def advice_at(self, at: Origin | None, pattern: str, text: str, seconds: float, **fields: Any) -> Advice:
        """Its `graph` and `ops` are those of the plan's picture that the line gives in its first module."""
        key = (at.file, at.line) if at else ("", 0)
        graph, ops = self._drawn.get(key, (next(iter(self.grouping.graphs)), []))
        if at and (is_torchs(at.file) or (fields.get("variant") or pattern) in _CURED_FROM_OUTSIDE):
            at = users_own(at)
        place: dict[str, Any] = {"graph": graph, "ops": tuple(ops)}
        if at and at.line:
            place |= {"file": at.file, "line": at.line}
        return Advice(pattern, text, str(at or self.grouping.name), seconds, **(place | fields))

    @cached_property
    def _drawn(self) -> dict[tuple[str, int], tuple[str, list[str]]]:
        found: dict[tuple[str, int], tuple[str, list[str]]] = {}
        firsts: dict[tuple[str, int], tuple[str, Origin]] = {}
        for name, p in self.grouping.graphs.items():
            for op in () if p.graph.is_backward else p.graph.ops:
                if (origin := p.graph.origins.get(op.name)) and not is_gradient(op):
                    key = origin.file, origin.line
                    if firsts.setdefault(key, (name, origin)) == (name, origin):
                        found.setdefault(key, (name, []))[1].append(op.name)
        return found

    @cached_property
    def _attention_lines(self) -> set[Origin | None]:
        ops = self.forward_ops()
        return {graph.origins.get(op.name) for graph, op in ops if kind_name(op) == "aten._safe_softmax"} - {None}

    @cached_property
    def _index(self) -> dict[tuple[str, bool, str, bool], list[Priced]]:
        index = defaultdict(list)
        for each in self.groups:
            graph = self.graph_of(each)
            for op in each.ops:
                index[graph.forward_name, graph.is_backward, op.name, False].append(each)
                index[graph.forward_name, graph.is_backward, _forward_name(graph, op), True].append(each)
        return index


def _forward_name(graph: Graph, op: fx.Node) -> str:
    """That of the op that `op` differentiates, or else its own."""
    return op.meta.get(GRADIENT_OF) or graph.forward_ops.get(op.name, op.name)
