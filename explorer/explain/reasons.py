"""All that is asked of the fuser that made a grouping. Nothing else reaches into a fuser's own folder."""

from __future__ import annotations

from torch import fx

from explorer.errors import ExplorerError
from explorer.explain.inductor import apart as their_apart
from explorer.explain.inductor import reasons as theirs
from explorer.explain.inductor.remedy import InductorRemedies, Under
from explorer.explain.partitioner import apart as our_apart
from explorer.explain.partitioner import reasons as ours
from explorer.explain.partitioner import replay as our_replay
from explorer.explain.partitioner.remedy import Remedies
from explorer.explain.partitioner.replay import ReplayStep
from explorer.partition.grouping import GroupedGraph

AnyRemedies = Remedies | InductorRemedies

__all__ = [
    "AnyRemedies",
    "Remedies",
    "ReplayStep",
    "edge_reason",
    "reason_for",
    "remedies_for",
    "replay",
    "shares_call",
    "why_apart",
]


def reason_for(p: GroupedGraph, op: fx.Node) -> str:
    return (theirs if p.inductor else ours).reason_for(p, op)  # type: ignore[no-any-return]


def edge_reason(p: GroupedGraph, source: int, user: int) -> str:
    return (theirs if p.inductor else ours).edge_reason(p, source, user)  # type: ignore[no-any-return]


def why_apart(p: GroupedGraph, first: fx.Node, last: fx.Node) -> tuple[list[str], list[fx.Node]]:
    return (their_apart if p.inductor else our_apart).why_apart(p, first, last)  # type: ignore[no-any-return]


def shares_call(p: GroupedGraph, first: fx.Node, last: fx.Node) -> bool:
    """Whether the fuser rewrote both ops into one library call."""
    return p.inductor is not None and their_apart.shares_call(p, first, last)


def remedies_for(p: GroupedGraph, *, may_compile: bool = True, under: Under | None = None) -> AnyRemedies:
    """The search for a setting that fuses ops. `under` gives the graph under other options of Inductor's."""
    return InductorRemedies(p, may_compile, under or p.inductor.under) if p.inductor else Remedies(p)


def replay(p: GroupedGraph) -> list[ReplayStep]:
    if p.inductor:
        raise ExplorerError("Only our partitioner has a replay. For Inductor's refusals, use why() and cuts().")
    return our_replay.replay(p)
