"""The order in which one call runs a program's graphs."""

from __future__ import annotations

from explorer.capture.dynamo.breaks import Break
from explorer.explain.sequence import running_order
from explorer.partition.grouping import Grouping


def step_order(grouping: Grouping) -> list[str | Break]:
    """Backward graphs run last to first: where the program calls backward(), or else at its end."""
    order: list[str | Break] = []
    waiting: list[str] = []
    graphs = {name: (p.unfused or p).graph for name, p in grouping.graphs.items()}
    for item in running_order((p.graph for p in grouping.graphs.values()), grouping.breaks):
        if item.calls_backward if isinstance(item, Break) else graphs[item[0]].follows_backward:
            order, waiting = order + waiting[::-1], []
        if isinstance(item, Break):
            order.append(item)
        else:
            order.append(item[0])
            waiting += item[1:]
    return order + waiting[::-1]
