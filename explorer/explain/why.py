"""Why one op runs where it does, or why two ops do not share a partition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import fx

from explorer.explain.paths import across_group, consumers, neighbours, path_through, shortest, trail_ops
from explorer.explain.reasons import cycle_blocker, reason_for, refusal_clause
from explorer.explain.remedy import Remedy, remedy, shared_partitions
from explorer.graph.ops import is_op, is_view, label, producer
from explorer.partition.decisions import Merge
from explorer.partition.grouping import GroupedGraph
from explorer.partition.merging import edges_of
from explorer.partition.rules import Rules
from explorer.wording import arrows, partition_names

Finding = tuple[list[str], list[fx.Node]]  # sentences, and the path that they speak of


@dataclass(frozen=True, repr=False)
class Answer:
    """Prints as its `text`.

    together: whether the ops share a partition, or whether the one op is in any.
    path: the ops that keep them apart, in order.
    rules, change: rules under which they were seen to fuse, and the difference in words.
    """

    text: str
    graph: str
    ops: tuple[str, ...]
    together: bool
    path: tuple[str, ...] = ()
    rules: Rules | None = None
    change: str | None = None

    def __repr__(self) -> str:
        return self.text


def why(p: GroupedGraph, a: fx.Node, b: fx.Node | None = None, *, suggest: bool = True) -> Answer:
    """`suggest` looks for a change of rules, which takes partitioning again."""
    asked = [a] if b is None or b is a else [a, b]
    names = tuple(op.name for op in asked)
    ops = sorted(asked, key=lambda op: p.primitives.members[op].start)
    if shared := shared_partitions(p, ops):
        return Answer(_together(p, ops, shared), p.graph.name, names, True)

    sentences, path = _apart(p, *ops) if len(ops) == 2 else ([reason_for(p, a)], [])
    fix = remedy(p, ops) if suggest else Remedy("")
    text = " ".join(dict.fromkeys(filter(None, [*sentences, fix.sentence])))
    return Answer(text, p.graph.name, names, False, tuple(op.name for op in path if is_op(op)), fix.rules, fix.change)


def _together(p: GroupedGraph, ops: Sequence[fx.Node], shared: list[int]) -> str:
    if len(ops) == 1:
        return reason_for(p, ops[0])
    sentence = f"{label(p.graph, ops[0])} and {label(p.graph, ops[1])} are fused together in {partition_names(shared)}."
    return " ".join([sentence, *(reason_for(p, op) for op in ops if len(p.partitions_with(op)) > 1)])


def _apart(p: GroupedGraph, first: fx.Node, last: fx.Node) -> Finding:
    eager = [op for op in (first, last) if not p.partitions_with(op)]
    both = f"{label(p.graph, first)} and {label(p.graph, last)}"
    sentences = [f"{both} are not fused."]
    if not eager:
        places = (f"{op.name} is in {partition_names(p.partitions_with(op))}" for op in (first, last))
        sentences = [f"{both} are not fused: {' and '.join(places)}."]
    sentences += [reason_for(p, op) for op in eager]

    refusals = _refusals_between(p, first, last)
    if refusals and len(refusals) == 1:
        found = _refused(p, first, last, refusals[0], "The partitioner refused to merge their groups")
    elif path := path_through(first, last, p.log.barred.__contains__):
        found = _blocked(p, path)
    elif refusals:
        found = _refused_on_the_way(p, first, last, refusals[0])
    elif refusals is not None or first in p.log.barred or last in p.log.barred:
        found = [], shortest([first], {last}, consumers)
    else:
        found = _unrelated(p, first, last)
    return sentences + found[0], found[1]


def _refusals_between(p: GroupedGraph, first: fx.Node, last: fx.Node) -> list[Merge] | None:
    """The fewest refused merges that would have joined the two: none in one group, and None if nothing would have."""
    if first in p.log.barred or last in p.log.barred:
        return None
    links: dict[int, dict[int, Merge]] = {}
    for merge in p.log.refusals.values():
        a, b = p.log.group_of[merge.into], p.log.group_of[merge.other]
        links.setdefault(a, {}).setdefault(b, merge)
        links.setdefault(b, {}).setdefault(a, merge)
    starts, goals = (
        [p.log.group_of[n] for n in p.primitives.members[op] if not p.primitives.nodes[n].is_getitem]
        for op in (first, last)
    )
    groups = shortest(starts, goals, lambda group: links.get(group, ()))
    return [links[a][b] for a, b in pairwise(groups)] if groups else None


def _refused(p: GroupedGraph, first: fx.Node, last: fx.Node, refusal: Merge, opening: str) -> Finding:
    sentences = [f"{opening}: {refusal_clause(p, refusal)}."]
    if refusal.trail is None:
        return sentences, shortest([first], {last}, consumers) or shortest([first], {last}, neighbours)
    edges, members = edges_of(refusal.trail), p.primitives.members
    ends = [*members[first], *members[last]]
    lead, tail = across_group(p, ends, [edges[0][0]]), across_group(p, [edges[-1][1]], ends)
    before, after = ([producer(p.primitives.nodes[number].op) for number in way] for way in (lead, tail))
    cycle = trail_ops(p, refusal.trail)
    sentences.append(f"The path is {arrows(op.name for op in cycle)}.")
    if (blocker := cycle_blocker(p, refusal)) in p.log.barred:
        sentences.append(reason_for(p, blocker))
    path = list(dict.fromkeys([*before, *cycle, *after]))
    return sentences, [first] * (first not in path) + path + [last] * (last not in path)


def _refused_on_the_way(p: GroupedGraph, first: fx.Node, last: fx.Node, refusal: Merge) -> Finding:
    a, b = (label(p.graph, p.primitives.nodes[number].op) for number in (refusal.into, refusal.other))
    opening = f"Other groups lie between them, and the partitioner refused to merge that of {a} with that of {b}"
    return _refused(p, first, last, refusal, opening)


def _blocked(p: GroupedGraph, path: list[fx.Node]) -> Finding:
    blocker = min((op for op in path[1:-1] if op in p.log.barred), key=is_view)
    route = arrows(op.name for op in path)
    sentence = f"Data goes from one to the other through {blocker.name} ({route}), which has to run between them."
    return [sentence, reason_for(p, blocker)], path


def _unrelated(p: GroupedGraph, first: fx.Node, last: fx.Node) -> Finding:
    rule = "The partitioner joins only an op and its users, or the readers of one tensor"
    path = shortest([first], {last}, neighbours)
    blocker = next((op for op in path if op in p.log.barred), None)
    if blocker is None:
        return [f"{rule}, and nothing connects these two."], []
    sentence = f"{rule}. Neither of these feeds the other, and the nearest link between them is {blocker.name}."
    return [sentence, reason_for(p, blocker)], path
