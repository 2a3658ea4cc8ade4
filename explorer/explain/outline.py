"""A grouping in a few lines of text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import fx

from explorer.capture.breaks import Break
from explorer.explain.sequence import reason_of, running_order
from explorer.partition.grouping import GroupedGraph
from explorer.wording import counted, listed

_MAX_LINES = 8


def program_outline(partitionings: Mapping[str, GroupedGraph], breaks: Sequence[Break]) -> list[str]:
    """Every graph, with the breaks between them."""
    lines = []
    for item in running_order((p.graph for p in partitionings.values()), breaks):
        if isinstance(item, Break):
            lines.append(f"graph break at {item.source}: {reason_of(item)}")
        else:
            lines += (line for name in item for line in outline(partitionings[name]))
    return lines


def outline(p: GroupedGraph) -> list[str]:
    eager = [op.name for op in p.graph.ops if not p.partitions_with(op)]
    ops, partitions = counted(len(p.graph.ops), "op"), counted(len(p.partitions), "partition")
    lines = [f"{p.graph.name}: {ops} → {partitions} + {len(eager):,} eager"]
    lines += (f"  P{id_}: {listed(op.name for op in ops)}" for id_, ops in enumerate(p.partition_ops[:_MAX_LINES]))
    if len(p.partitions) > _MAX_LINES:
        lines.append(f"  and {counted(len(p.partitions) - _MAX_LINES, 'more partition')}")
    return [*lines, f"  eager: {listed(eager)}"] if eager else lines


def primitive_names(p: GroupedGraph, op: fx.Node) -> list[str]:
    """What `op` decomposes into, whether or not these rules let it."""
    recipe = p.verdicts[op].recipe
    return [step.primitive for step in recipe.steps if step.primitive != "getitem"] if recipe else []
