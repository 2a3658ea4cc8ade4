"""A grouping in a few lines of text."""

from __future__ import annotations

from explorer.capture.dynamo.breaks import Break
from explorer.explain.sequence import reason_of, running_order
from explorer.partition.grouping import GroupedGraph, Grouping
from explorer.wording import counted


def program_outline(grouping: Grouping) -> list[str]:
    """Every graph, with the breaks between them."""
    lines = []
    for item in running_order((p.graph for p in grouping.graphs.values()), grouping.breaks):
        if isinstance(item, Break):
            lines.append(f"graph break at {item.source}: {reason_of(item)}")
            continue
        for name in item:
            p = grouping.graphs[name]
            lines += [f"{name}: {counts_of(p)}", *(f"  {line}" for line in p.fuser.outline(p))]
    return lines


def counts_of(p: GroupedGraph) -> str:
    """`7 ops → 2 partitions + 1 eager`"""
    return f"{counted(len(p.graph.ops), 'op')} → {p.fuser.counts(p)}"
