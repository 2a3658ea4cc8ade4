"""Which op of one grouping is which op of another, where the programs may differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import fx

from explorer.graph.ops import Graph, is_view, kind_name
from explorer.graph.origin import Origin
from explorer.partition.grouping import Grouping


class PlacedOp(NamedTuple):
    graph: Graph
    op: fx.Node

    @property
    def origin(self) -> Origin | None:
        return self.graph.origins.get(self.op.name)

    @property
    def module(self) -> str:
        return self.origin.module if self.origin else ""


def own_ops(grouping: Grouping) -> list[PlacedOp]:
    """Without the views, and without the forward ops that backward repeats."""
    graphs = (p.graph for p in grouping.graphs.values())
    ops = (PlacedOp(graph, op) for graph in graphs for op in graph.ops)
    return [each for each in ops if not is_view(each.op) and each.graph.forward_ops.get(each.op.name) != each.op.name]


def matched(a: Grouping, b: Grouping) -> dict[PlacedOp, PlacedOp]:
    """Lines move when a file is edited, so a line is known by its text. Ops of edited lines pair up in their order."""
    keys: list[Callable[[PlacedOp], Hashable]] = [
        lambda each: (each.module, each.origin and (each.origin.text() or str(each.origin))),
        lambda each: each.origin and each.origin.text(),  # its module was renamed or wrapped
        lambda each: each.module,
    ]
    keys = [lambda each, key=key: (each.graph.is_backward, key(each)) for key in keys]  # type: ignore[misc]
    if a.fingerprint == b.fingerprint:  # one fuser may run a backward op in forward
        keys.insert(0, lambda each: (each.graph.forward_name, each.op.name))
    pairs: dict[PlacedOp, PlacedOp] = {}
    ours, theirs = own_ops(a), own_ops(b)
    for key in keys:
        alike: dict[Hashable, tuple[list[PlacedOp], list[PlacedOp]]] = defaultdict(lambda: ([], []))
        taken = {*pairs, *pairs.values()}
        for side, ops in enumerate((ours, theirs)):
            for each in ops:
                if each not in taken:
                    alike[kind_name(each.op), key(each)][side].append(each)
        for left, right in alike.values():
            pairs.update(zip(left, right, strict=False))
    return pairs
