"""Paths between ops, for an explanation to point at."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import TypeVar

from torch import fx

from explorer.graph.ops import is_getitem, is_op, producer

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


def producers(node: fx.Node) -> Iterator[fx.Node]:
    return map(producer, node.all_input_nodes)


def neighbours(node: fx.Node) -> list[fx.Node]:
    return [*producers(node), *consumers(node)]


def path_from(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    """The shortest flow of data from `first` to `last`."""
    return shortest([first], {last}, lambda op: (user for user in consumers(op) if not user > last))


def path_through(first: fx.Node, last: fx.Node, blocks: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The shortest flow of data from `first` to `last` that passes a blocking op on the way."""

    def onward(state: tuple[fx.Node, bool]) -> Iterator[tuple[fx.Node, bool]]:
        op, has_passed = state
        has_passed = has_passed or (op is not first and blocks(op))
        return ((user, has_passed) for user in consumers(op) if not user > last)

    return [op for op, _ in shortest([(first, False)], {(last, True)}, onward)]


def reached(starts: Iterable[T], onward: Callable[[T], Iterable[T]]) -> set[T]:
    seen = set(starts)
    stack = list(seen)
    while stack:
        fresh = set(onward(stack.pop())) - seen
        seen |= fresh
        stack += fresh
    return seen
