"""Measured times on a plan's groups: their own, or eager's for the ops that they hold."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from explorer.cost.groups import Group, launches_in
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.graph.ops import backward_name
from explorer.partition.grouping import Grouping
from explorer.trace.laps import Ran
from explorer.trace.names import short_name

EAGER, COMPILED = "eager", "torch.compile"
Runs = Mapping[Group, Sequence[Ran]]


@dataclass(frozen=True)
class MeasuredGroup:
    """One of `Plan.groups`, with the times of one run of it. `seconds` is None if the trace has none.

    Where `ran` is "eager", both times and the `kernels` are those of eager, for the ops that the group holds.
    """

    graph: str
    kind: str
    ops: tuple[str, ...]
    partition: int | None
    ran: str
    seconds: float | None
    predicted: float
    kernels: tuple[str, ...]


def mean_seconds(runs: Sequence[Ran]) -> float:
    return statistics.fmean(run.seconds for run in runs)


def measured_groups(grouping: Grouping, pricing: Pricing, runs: Runs, in_eager: Collection[str]) -> list[MeasuredGroup]:
    """The `runs` of the graphs `in_eager` are those of eager's launches."""
    groups = [each for p in grouping.graphs.values() for each in priced(p, pricing)[: len(launches_in(p))]]
    held = _eager_parts(grouping, pricing, groups, in_eager)
    return [
        _measured(each.group, EAGER, held.get(each, ()), runs)
        if each.group.graph in in_eager
        else _measured(each.group, COMPILED, [(each, 1.0)], runs)
        for each in groups
    ]


def _eager_parts(
    grouping: Grouping, pricing: Pricing, groups: Sequence[Priced], names: Collection[str]
) -> dict[Priced, list[tuple[Priced, float]]]:
    """An op that lies in several groups is shared evenly among them. What backward recomputes counts in forward."""
    holders: dict[tuple[str, str], list[Priced]] = defaultdict(list)
    for each in groups:
        for op in each.group.ops:
            holders[each.group.graph, op].append(each)
    parts: dict[Priced, list[tuple[Priced, float]]] = defaultdict(list)
    for name in names:
        p = grouping.graphs[name]
        halves = name, p.graph.forward_name, backward_name(name)  # Inductor may move an op to the other one
        launches, captured = priced_eager(p, pricing), {op.name for op in (p.unfused or p).graph.ops}
        if sum(launch.ops[0].name in captured for launch in launches) < len(launches) / 2:
            # Eager runs another form of an optimizer, so no op is the same, and the groups share all by their bytes.
            own = [each for each in groups if each.group.graph == name]
            total = sum(each.group.bytes for each in own) or 1
            for each in own:
                parts[each] += [(launch, each.group.bytes / total) for launch in launches]
            continue
        for launch in launches:
            own = next(filter(None, (holders.get((half, launch.ops[0].name)) for half in halves)), [])
            for each in own:
                parts[each].append((launch, 1 / len(own)))
    return parts


def _measured(group: Group, how: str, parts: Sequence[tuple[Priced, float]], runs: Runs) -> MeasuredGroup:
    """`parts` are the launches whose time it gets, each with its fraction."""
    ran = [(runs[each.group], fraction) for each, fraction in parts if each.group in runs]
    seconds = sum(mean_seconds(own) * fraction for own, fraction in ran) if ran else None
    kernels = tuple(short_name(kernel.name) for own, _ in ran for kernel in own[0].kernels)
    predicted = sum((each.seconds * fraction for each, fraction in parts), 0.0)
    return MeasuredGroup(group.graph, group.kind, group.ops, group.partition, how, seconds, predicted, kernels)
