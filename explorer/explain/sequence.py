"""A program's graphs and graph breaks in the order that they ran."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from explorer.capture.dynamo.breaks import Break
from explorer.graph.ops import Graph

Pair = tuple[str, ...]  # the name of a forward graph, and that of its backward if it has one


def running_order(graphs: Iterable[Graph], breaks: Sequence[Break]) -> list[Pair | Break]:
    """A backward graph stands with its forward, since the same breaks bound both."""
    pairs: dict[str, Pair] = {}
    for graph in graphs:
        pairs[graph.forward_name] = (*pairs.get(graph.forward_name, ()), graph.name)
    order: list[Pair | Break] = [each for each in breaks if each.after is None]
    for forward, pair in pairs.items():
        order += [pair, *(each for each in breaks if each.after == forward)]
    return order


def position_of(order: Sequence[Pair | Break], graph: str) -> int:
    return next(at for at, item in enumerate(order) if not isinstance(item, Break) and graph in item)


def breaks_between(order: Sequence[Pair | Break], a: str, b: str) -> list[Break]:
    start, end = sorted((position_of(order, a), position_of(order, b)))
    return [item for item in order[start:end] if isinstance(item, Break)]


def round_graph(order: Sequence[Pair | Break], graph: str) -> list[Pair | Break]:
    """One graph, with the breaks just before and just after it."""
    start = end = at = position_of(order, graph)
    while start and isinstance(order[start - 1], Break):
        start -= 1
    while end + 1 < len(order) and isinstance(order[end + 1], Break):
        end += 1
    return [*order[start:at], (graph,), *order[at + 1 : end + 1]]


def place_of(graph_break: Break) -> str:
    """``train.py:6 (`if loss > 0:`)``"""
    text = graph_break.origin.text()
    return f"{graph_break.source} (`{text}`)" if text else graph_break.source


def reason_of(graph_break: Break) -> str:
    """On one line, and with no full stop."""
    return " ".join(graph_break.reason.split()).removesuffix(".")
