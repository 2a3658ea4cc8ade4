"""A grouping in a few lines of text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import fx

from explorer.capture.dynamo.breaks import Break
from explorer.explain.sequence import reason_of, running_order
from explorer.partition.grouping import GroupedGraph, Launch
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


def launch_counts(p: GroupedGraph) -> str:
    """`3 kernels + 2 library calls`, for a fuser that gives its launches."""
    calls = len(p.launches or ()) - len(p.partitions)
    return f"{counted(len(p.partitions), 'kernel')} + {counted(calls, 'library call')}"


def _launches_outline(p: GroupedGraph, launches: Sequence[Launch]) -> list[str]:
    lines = [f"{p.graph.name}: {counted(len(p.graph.ops), 'op')} → {launch_counts(p)}"]
    for launch in launches[: 2 * _MAX_LINES]:
        name = "library" if launch.partition is None else f"P{launch.partition}, {launch.shape}"
        lines.append(
            f"  {name}: {listed(op.name for op in p.ops_in(launch.numbers))}" + f" ({launch.role})" * bool(launch.role)
        )
    if len(launches) > 2 * _MAX_LINES:
        lines.append(f"  and {len(launches) - 2 * _MAX_LINES:,} more")
    stages = p.inductor.removed if p.inductor else {}
    early = [op.name for op, stage in stages.items() if stage == "forward"]
    others = {"computed in forward": early, "removed": [op.name for op in stages if op.name not in early]}
    return lines + [f"  {title}: {listed(names)}" for title, names in others.items() if names]


def outline(p: GroupedGraph) -> list[str]:
    if p.launches is not None:
        return _launches_outline(p, p.launches)
    eager = [op.name for op in p.graph.ops if not p.partitions_with(op)]
    ops, partitions = counted(len(p.graph.ops), "op"), counted(len(p.partitions), "partition")
    lines = [f"{p.graph.name}: {ops} → {partitions} + {len(eager):,} eager"]
    lines += (f"  P{id_}: {listed(op.name for op in ops)}" for id_, ops in enumerate(p.partition_ops[:_MAX_LINES]))
    if len(p.partitions) > _MAX_LINES:
        lines.append(f"  and {counted(len(p.partitions) - _MAX_LINES, 'more partition')}")
    return [*lines, f"  eager: {listed(eager)}"] if eager else lines


def primitive_names(p: GroupedGraph, op: fx.Node) -> list[str]:
    """What `op` decomposes into, whether or not these rules let it."""
    if p.inductor:
        nodes = (p.primitives.nodes[number] for number in p.primitives.members[op])
        return list(dict.fromkeys(node.step.primitive for node in nodes if node.step and not node.is_view))
    recipe = p.verdicts[op].recipe
    return [step.primitive for step in recipe.steps if step.primitive != "getitem"] if recipe else []
