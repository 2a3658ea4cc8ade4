"""What kept two ops out of one of Inductor's kernels, and the path that shows it."""

from __future__ import annotations

from itertools import pairwise, product
from weakref import WeakKeyDictionary

from torch import fx

from explorer.explain.paths import path_from, shortest
from explorer.fusers.inductor.phrases import COMBO, NOT_COMBINED
from explorer.fusers.inductor.reasons import (
    described,
    launch_at,
    launch_name,
    log_of,
    places_of,
    reason_for,
    refusal,
    store,
)
from explorer.graph.ops import label
from explorer.partition.grouping import GroupedGraph
from explorer.wording import arrows, listed

Feeds = dict[int, dict[int, int]]  # for each launch, those that read it, each with a node that it reads
_FEEDS: WeakKeyDictionary[GroupedGraph, Feeds] = WeakKeyDictionary()


def shares_call(p: GroupedGraph, first: fx.Node, last: fx.Node) -> bool:
    shared = set(places_of(p, first)).intersection(places_of(p, last))
    return first is not last and any(launch_at(p, place).partition is None for place in shared)


def side_by_side(p: GroupedGraph, first: fx.Node, last: fx.Node) -> str:
    """Say that two ops share only a combo's launch, if that is so."""
    shared = sorted(set(places_of(p, first)).intersection(places_of(p, last)))
    for launch in (launch_at(p, place) for place in shared):
        homes = [{piece for piece in launch.pieces if op in piece.ops} for op in (first, last)]
        if not all(homes) or homes[0] & homes[1]:
            return ""
    both = f"{label(p.graph, first)} and {label(p.graph, last)}"
    return f"{both} run side by side in {described(p, shared[0])}. {COMBO}"


def why_apart(p: GroupedGraph, first: fx.Node, last: fx.Node) -> tuple[list[str], list[fx.Node]]:
    path, log = path_from(first, last), log_of(p)
    pairs = _kernel_pairs(p, first, last)
    if not (
        p.fused_in(first) and p.fused_in(last)
    ):  # one of them has no kernel of Inductor's, and its own reason says so
        return [], path
    if not path and any(launch_at(p, place).pieces for pair in pairs for place in pair):
        return [NOT_COMBINED], path  # what lies between two combos may be their other pieces' doing
    feeds = _feeds(p)
    if direct := next((pair for pair in pairs if pair[1] in feeds[pair[0]]), None):
        return [refusal(p, *direct), *store(p, feeds[direct[0]][direct[1]])], path
    if way := library_between(p, first, last):
        blocker = p.ops_in(launch_at(p, way).numbers)[-1]
        route = f" ({arrows(op.name for op in path)})" if blocker in path else ""
        sentence = f"Data goes from one to the other through {blocker.name}{route}, which has to run between them."
        return [sentence, reason_for(p, blocker)], path
    if asked := next((pair for pair in pairs if pair in log.refusals), None):
        return [refusal(p, *asked)], path
    ways_round = (shortest([start], {end}, feeds.__getitem__) for start, end in pairs)
    if way_round := next(filter(None, ways_round), None):
        names = arrows(launch_name(p, place) for place in way_round)
        return [f"Other kernels lie between them ({names}).", refusal(p, *next(pairwise(way_round)))], path
    if sharing := next((pair for pair in pairs if log.buffers[pair[0]] & log.buffers[pair[1]]), None):
        names = listed(launch_name(p, place) for place in sharing)
        return [f"{names} have a tensor in common.", refusal(p, *sharing)], path
    both = f"the kernels of {label(p.graph, first)} and {label(p.graph, last)}"
    if p.fuser.options.get("aggressive_fusion"):
        return [
            f"Inductor only tries to fuse kernels of one size or with a tensor in common, and {both} are neither."
        ], path
    return [f"Inductor only tries to fuse kernels that read or write the same tensor, and {both} share none."], path


def library_between(p: GroupedGraph, first: fx.Node, last: fx.Node) -> int | None:
    """A library call on the way from the one to the other, if there is one for each pair of their kernels."""
    feeds, found = _feeds(p), []

    def onward(state: tuple[int, int | None]) -> list[tuple[int, int | None]]:
        place, call = state
        call = place if call is None and launch_at(p, place).partition is None else call
        return [(reader, call) for reader in feeds[place] if reader <= end]

    for start, end in _kernel_pairs(p, first, last):
        goals = {(end, call) for call in range(start, end)}
        way = shortest([(start, None)], goals, onward)  # type: ignore[arg-type]
        if not way:
            return None
        found.append(way[-1][1])
    return found[0] if found else None


def _kernel_pairs(p: GroupedGraph, first: fx.Node, last: fx.Node) -> list[tuple[int, int]]:
    """Nearest first."""
    sides = ([at for at in places_of(p, op) if launch_at(p, at).partition is not None] for op in (first, last))
    return sorted(((min(pair), max(pair)) for pair in product(*sides)), key=lambda pair: pair[1] - pair[0])


def _feeds(p: GroupedGraph) -> Feeds:
    if p not in _FEEDS:
        places, feeds = log_of(p).places, _FEEDS.setdefault(p, {at: {} for at in range(len(log_of(p).launches))})
        behind: list[set[int]] = []  # for each node, the launched nodes whose values it stands for
        for number, node in enumerate(p.primitives.nodes):
            sources, place = {source for each in node.inputs for source in behind[each]}, places[number]
            behind.append(sources if place is None else {number})
            for source in sorted(sources) if place is not None else ():
                if (writer := places[source]) is not None and writer != place and place is not None:
                    feeds[writer].setdefault(place, source)
    return _FEEDS[p]
