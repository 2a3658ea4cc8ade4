"""A priced plan, with the look-ups that the patterns share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.fused_work import Body
from explorer.cost.op_call import OpCall
from explorer.cost.pricing import Priced, Pricing, priced
from explorer.graph.ops import Graph, is_getitem, is_view, kind_name
from explorer.graph.origin import Origin
from explorer.partition.grouping import Grouping

ROUNDING = "Results change only by rounding."


class Saving(NamedTuple):
    group: Priced
    seconds: float  # for each run of its graph


@dataclass(frozen=True, eq=False)
class PricedPlan:
    grouping: Grouping
    pricing: Pricing

    @cached_property
    def groups(self) -> list[Priced]:
        return [each for p in self.grouping.graphs.values() for each in priced(p, self.pricing)]

    @cached_property
    def seconds(self) -> float:
        return sum(each.seconds * self.graph_of(each).calls for each in self.groups)

    @property
    def forward_graphs(self) -> list[Graph]:
        return [p.graph for p in self.grouping.graphs.values() if p.graph.is_compiled and not p.graph.is_backward]

    def graph_of(self, each: Priced) -> Graph:
        return self.grouping.graphs[each.group.graph].graph

    def calls(self, *kinds: str) -> Iterator[tuple[Priced, OpCall]]:
        """The groups of these kinds that are one op on the GPU."""
        for each in self.groups:
            if each.group.kind in kinds and isinstance(each.subject, OpCall) and each.subject.results and each.kernels:
                yield each, each.subject

    def groups_with(self, graph: Graph, ops: Iterable[fx.Node], *, backward: bool = True) -> list[Priced]:
        """Those that run `ops`, and those that differentiate them."""
        sides = (False, True) if backward else (graph.is_backward,)
        names = {graph.forward_ops.get(op.name, op.name) if backward else op.name for op in ops}
        keys = ((graph.forward_name, side, name, backward) for side in sides for name in sorted(names))
        return list(dict.fromkeys(each for key in keys for each in self._index.get(key, ())))

    def is_attentions_own(self, graph: Graph, op: fx.Node) -> bool:
        """Whether scaled_dot_product_attention ran it, on the path that works in float32 with no fused kernel."""
        return graph.origins.get(op.name) in self._attention_lines

    def saving(self, each: Priced, instead: OpCall | Body) -> Saving:
        return Saving(each, each.seconds - self.pricing.seconds(instead))

    def streaming(self, nbytes: float) -> float:
        """The time of a plain fused kernel."""
        return self.pricing.seconds(Body((), (), (), nbytes))

    def source(self, graph: Graph, ops: Iterable[fx.Node]) -> str:
        return next((str(graph.origins[op.name]) for op in ops if op.name in graph.origins), self.grouping.name)

    def advice(self, pattern: str, savings: Collection[Saving], text: str, numbers: str, **where: Any) -> Advice:
        """It points to the forward group that gains most, unless a `source` is given."""
        seconds = sum(gain * self.graph_of(each).calls for each, gain in savings)
        lead = max(savings, key=lambda saving: (not self.graph_of(saving.group).is_backward, saving.seconds)).group
        graph = self.graph_of(lead)
        source = where.get("source") or self.source(graph, lead.ops)
        return Advice(pattern, text, source, seconds, numbers, graph=graph.name, ops=lead.group.ops)

    @cached_property
    def _attention_lines(self) -> set[Origin]:
        found = ((graph, op) for graph in self.forward_graphs for op in graph.ops if op.name in graph.origins)
        return {graph.origins[op.name] for graph, op in found if kind_name(op) == "aten._safe_softmax"}

    @cached_property
    def _index(self) -> dict[tuple[str, bool, str, bool], list[Priced]]:
        index = defaultdict(list)
        for each in self.groups:
            graph = self.graph_of(each)
            for name in each.group.ops:
                index[graph.forward_name, graph.is_backward, name, False].append(each)
                index[graph.forward_name, graph.is_backward, graph.forward_ops.get(name, name), True].append(each)
        return index


def passes_on(node: fx.Node) -> bool:
    return is_getitem(node) or is_view(node)


def source_of(node: fx.Node, through: Callable[[fx.Node], bool] = passes_on) -> fx.Node:
    """What a value comes from, looking back through each op's first operand."""
    while node.op == "call_function" and node.all_input_nodes and through(node):
        node = node.all_input_nodes[0]
    return node


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The ops that read a value or a view of it, and the graph's output node if it is returned."""
    return [reader for user in node.users for reader in (readers_of(user) if passes_on(user) else [user])]


def results_of(graph: Graph) -> list[fx.Node]:
    """A forward graph's outputs, but for those that are there only for backward."""
    return [out for out in graph.outputs[: len(graph.outputs) - len(graph.saved)] if isinstance(out, fx.Node)]
