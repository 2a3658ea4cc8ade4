"""Measured times on a plan's groups: their own, or eager's for the ops that they hold."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from explorer.cost.groups import Group, launches_in
from explorer.cost.pricing import Priced, Pricing, priced, priced_eager
from explorer.graph.ops import backward_name
from explorer.partition.grouping import Grouping
from explorer.trace.names import short_name
from explorer.trace.placing import Ran

Runs = Mapping[Group, Sequence[Ran]]


@dataclass(frozen=True)
class MeasuredGroup:
    """One of `Plan.groups`, with the times of one run of it. `seconds` is None if the trace has none.

    For a trace of eager, both times and the `kernels` are those of eager, for the ops that the group holds.
    """

    graph: str
    kind: str
    ops: tuple[str, ...]
    partition: int | None
    seconds: float | None
    predicted: float
    kernels: tuple[str, ...]


def mean_seconds(runs: Sequence[Ran]) -> float:
    return statistics.fmean(run.seconds for run in runs)


def own_times(grouping: Grouping, pricing: Pricing, runs: Runs) -> list[MeasuredGroup]:
    return [_measured(each.group, [(each, 1.0)], runs) for each in _groups(grouping, pricing)]


def eager_times(grouping: Grouping, pricing: Pricing, runs: Runs) -> list[MeasuredGroup]:
    """An op that lies in several groups is shared evenly among them. What backward recomputes counts in forward."""
    groups = _groups(grouping, pricing)
    holders: dict[tuple[str, str], list[Priced]] = defaultdict(list)
    for each in groups:
        for op in each.group.ops:
            holders[each.group.graph, op].append(each)
    parts: dict[Priced, list[tuple[Priced, float]]] = defaultdict(list)
    for name, p in grouping.graphs.items():
        halves = name, p.graph.forward_name, backward_name(name)  # Inductor may move an op to the other one
        for launch in priced_eager(p, pricing):
            own = next(filter(None, (holders.get((half, launch.ops[0].name)) for half in halves)), [])
            for each in own:
                parts[each].append((launch, 1 / len(own)))
    return [_measured(each.group, parts[each], runs) for each in groups]


def _groups(grouping: Grouping, pricing: Pricing) -> list[Priced]:
    return [each for p in grouping.graphs.values() for each in priced(p, pricing)[: len(launches_in(p))]]


def _measured(group: Group, parts: Sequence[tuple[Priced, float]], runs: Runs) -> MeasuredGroup:
    """`parts` are the launches whose time it gets, each with its fraction."""
    ran = [(runs[each.group], fraction) for each, fraction in parts if each.group in runs]
    seconds = sum(mean_seconds(own) * fraction for own, fraction in ran) if ran else None
    kernels = tuple(short_name(kernel.name) for own, _ in ran for kernel in own[0].kernels)
    predicted = sum((each.seconds * fraction for each, fraction in parts), 0.0)
    return MeasuredGroup(group.graph, group.kind, group.ops, group.partition, seconds, predicted, kernels)
