"""What kept two ops apart, and the path that shows it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from torch import fx

from explorer.explain.paths import neighbours, path_from, path_through, shortest
from explorer.explain.reason import reason_for
from explorer.fusers.nvfuser.decisions import Merge
from explorer.fusers.nvfuser.merging import Trail, edges_of
from explorer.fusers.nvfuser.reasons import cycle_blocker, refusal_clause
from explorer.graph.ops import is_view, label, producer
from explorer.partition.grouping import GroupedGraph
from explorer.primitives.graph import PrimitiveGraph
from explorer.remembered import remembered
from explorer.wording import arrows


class Finding(NamedTuple):
    """Sentences, the path that they speak of, and the eager op on it whose own reason completes them."""

    sentences: list[str]
    path: list[fx.Node]
    blocker: fx.Node | None = None


def why_apart(p: GroupedGraph, first: fx.Node, last: fx.Node) -> tuple[list[str], list[fx.Node]]:
    """The ops are in graph order, and share no partition."""
    known = _findings(p.primitives)
    if (first, last) not in known:
        known[first, last] = _find(p, first, last)
    sentences, path, blocker = known[first, last]
    return [*sentences, reason_for(p, blocker)] if blocker else sentences, path


@remembered
def _findings(_primitives: PrimitiveGraph) -> dict[tuple[fx.Node, fx.Node], Finding]:
    """Those so far. They rest on the merges alone, which settings share along with the primitives."""
    return {}


def _find(p: GroupedGraph, first: fx.Node, last: fx.Node) -> Finding:
    refusals = _refusals_between(p, first, last)
    if refusals and len(refusals) == 1:
        return _refused(p, first, last, refusals[0], "The partitioner refused to merge their groups")
    if path := path_through(first, last, p.log.barred.__contains__):
        return _blocked(p, path)
    if refusals:
        return _refused_on_the_way(p, first, last, refusals[0])
    if refusals is not None or first in p.log.barred or last in p.log.barred:
        return Finding([], path_from(first, last))
    return _unrelated(p, first, last)


def trail_ops(p: GroupedGraph, trail: Trail | None) -> list[fx.Node]:
    """The ops along a recorded cycle. The record has the edges between groups, and this adds the way across each."""
    nodes = p.primitives.nodes
    numbers: list[int] = []
    for source, user in edges_of(trail):
        numbers += (_across_group(p, numbers[-1:], [source]) or [source]) + [user]
    return list(dict.fromkeys(producer(nodes[number].op) for number in numbers))


def _across_group(p: GroupedGraph, starts: Iterable[int], goals: Iterable[int]) -> list[int]:
    """A way between nodes of one group. There is none if only a shared operand holds the group together."""
    nodes, group_of = p.primitives.nodes, p.log.group_of

    def beside(number: int) -> list[int]:
        return [n for n in (*nodes[number].users, *nodes[number].inputs) if group_of[n] == group_of[number]]

    return shortest(starts, set(goals), beside)


def _refusals_between(p: GroupedGraph, first: fx.Node, last: fx.Node) -> list[Merge] | None:
    """The fewest refused merges that would have joined the two: none in one group, and None if nothing would have."""
    if first in p.log.barred or last in p.log.barred:
        return None
    links = p.log.refused_links
    starts, goals = (
        [p.log.group_of[n] for n in p.primitives.members[op] if not p.primitives.nodes[n].is_getitem]
        for op in (first, last)
    )
    groups = shortest(starts, goals, lambda group: links.get(group, ()))
    return [links[a][b] for a, b in pairwise(groups)] if groups else None


def _refused(p: GroupedGraph, first: fx.Node, last: fx.Node, refusal: Merge, opening: str) -> Finding:
    sentences = [f"{opening}: {refusal_clause(p, refusal)}."]
    if refusal.trail is None:
        return Finding(sentences, path_from(first, last) or shortest([first], {last}, neighbours))
    edges, members = edges_of(refusal.trail), p.primitives.members
    ends = [*members[first], *members[last]]
    lead, tail = _across_group(p, ends, [edges[0][0]]), _across_group(p, [edges[-1][1]], ends)
    before, after = ([producer(p.primitives.nodes[number].op) for number in way] for way in (lead, tail))
    cycle = trail_ops(p, refusal.trail)
    sentences.append(f"The path is {arrows(op.name for op in cycle)}.")
    path = list(dict.fromkeys([*before, *cycle, *after]))
    if first not in path:
        path.insert(0, first)
    if last not in path:
        path.append(last)
    blocker = cycle_blocker(p, refusal)
    return Finding(sentences, path, blocker if blocker in p.log.barred else None)


def _refused_on_the_way(p: GroupedGraph, first: fx.Node, last: fx.Node, refusal: Merge) -> Finding:
    a, b = (label(p.graph, p.primitives.nodes[number].op) for number in (refusal.into, refusal.other))
    opening = f"Other groups lie between them, and the partitioner refused to merge that of {a} with that of {b}"
    return _refused(p, first, last, refusal, opening)


def _blocked(p: GroupedGraph, path: list[fx.Node]) -> Finding:
    blocker = min((op for op in path[1:-1] if op in p.log.barred), key=is_view)
    route = arrows(op.name for op in path)
    sentence = f"Data goes from one to the other through {blocker.name} ({route}), which has to run between them."
    return Finding([sentence], path, blocker)


def _unrelated(p: GroupedGraph, first: fx.Node, last: fx.Node) -> Finding:
    rule = "The partitioner joins only an op and its users, or the readers of one tensor"
    path = shortest([first], {last}, neighbours)
    blocker = next((op for op in path if op in p.log.barred), None)
    if blocker is None:
        return Finding([f"{rule}, and nothing connects these two."], [])
    sentence = f"{rule}. Neither of these feeds the other, and the nearest link between them is {blocker.name}."
    return Finding([sentence], path, blocker)
