"""Paths between ops, for an explanation to point at."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import TypeVar

from torch import fx

from explorer.graph.ops import is_getitem, is_op, producer
from explorer.partition.grouping import GroupedGraph
from explorer.partition.merging import Trail, edges_of

T = TypeVar("T", bound=Hashable)


def shortest(starts: Iterable[T], goals: Container[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """Both ends included. Empty if there is none."""
    came_from: dict[T, T | None] = dict.fromkeys(starts)
    queue = deque(came_from)
    while queue:
        here = queue.popleft()
        if here in goals:
            path = [here]
            while (back := came_from[path[-1]]) is not None:
                path.append(back)
            return path[::-1]
        for there in neighbours(here):
            if there not in came_from:
                came_from[there] = here
                queue.append(there)
    return []


def consumers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if is_getitem(user):
            yield from consumers(user)
        elif is_op(user):
            yield user


def _producers(node: fx.Node) -> Iterator[fx.Node]:
    return map(producer, node.all_input_nodes)


def neighbours(node: fx.Node) -> list[fx.Node]:
    return [*_producers(node), *consumers(node)]


def path_through(first: fx.Node, last: fx.Node, blocks: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The shortest flow of data from `first` to `last` that passes a blocking op on the way."""

    def onward(state: tuple[fx.Node, bool]) -> Iterator[tuple[fx.Node, bool]]:
        op, has_passed = state
        has_passed = has_passed or (op is not first and blocks(op))
        return ((user, has_passed) for user in consumers(op))

    return [op for op, _ in shortest([(first, False)], {(last, True)}, onward)]


def fence_round(first: fx.Node, last: fx.Node, is_unsupported: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The ops that could merge with `first`, `last` or the ops that join them, and are not needed to join them."""

    def partners(op: fx.Node) -> list[fx.Node]:
        readers = (user for operand in op.all_input_nodes for user in consumers(producer(operand)))
        return [other for other in (*neighbours(op), *readers) if is_op(other) and not is_unsupported(other)]

    link = shortest([first], {last}, consumers) or shortest([first], {last}, partners)
    needed = _reached(link, consumers) & _reached(link, _producers)
    fence = {other for op in needed for other in partners(op)} - needed
    return [op for op in first.graph.nodes if op in fence]


def _reached(starts: Iterable[T], onward: Callable[[T], Iterable[T]]) -> set[T]:
    seen = set(starts)
    stack = list(seen)
    while stack:
        fresh = set(onward(stack.pop())) - seen
        seen |= fresh
        stack += fresh
    return seen


def trail_ops(p: GroupedGraph, trail: Trail | None) -> list[fx.Node]:
    """The ops along a recorded cycle. The record has the edges between groups, and this adds the way across each."""
    nodes = p.primitives.nodes
    numbers: list[int] = []
    for source, user in edges_of(trail):
        numbers += (across_group(p, numbers[-1:], [source]) or [source]) + [user]
    return list(dict.fromkeys(producer(nodes[number].op) for number in numbers))


def across_group(p: GroupedGraph, starts: Iterable[int], goals: Iterable[int]) -> list[int]:
    """A way between nodes of one group. There is none if only a shared operand holds the group together."""
    nodes, group_of = p.primitives.nodes, p.log.group_of

    def beside(number: int) -> list[int]:
        return [n for n in (*nodes[number].users, *nodes[number].inputs) if group_of[n] == group_of[number]]

    return shortest(starts, set(goals), beside)
