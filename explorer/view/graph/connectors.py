"""Replaces long edges with labelled connectors. They cost Graphviz more than nodes do, and are hard to follow."""

from __future__ import annotations

import heapq

from explorer.view.graph.diagram import Box, Diagram, Edge, Node, shortened

MAX_SPAN = 12  # ranks
MAX_EDGES = 400
MAX_TOTAL_SPAN = 800


def shorten_edges(diagram: Diagram) -> None:
    ranks = _ranks(diagram)
    kept: set[Edge] = set()
    long = []
    total = 0
    for edge in sorted(diagram.edges, key=lambda edge: abs(ranks[edge.target] - ranks[edge.source])):
        span = ranks[edge.target] - ranks[edge.source]
        edge.points_up = span < 0
        total += abs(span)
        if abs(span) > MAX_SPAN or total > MAX_TOTAL_SPAN or len(kept) >= MAX_EDGES:
            long.append(edge)
        else:
            kept.add(edge)
    diagram.edges = [edge for edge in diagram.edges if edge in kept]

    leaving: dict[Node, list[Edge]] = {}
    arriving: dict[Node, list[Edge]] = {}
    for edge in long:
        leaving.setdefault(edge.source, []).append(edge)
        arriving.setdefault(edge.target, []).append(edge)
    parents = {child: box for box in (diagram.root, *diagram.boxes) for child in box.children}
    for node, edges in leaving.items():
        connector = _connector(parents[node], f"to:{node.key}", "to", [edge.target for edge in edges])
        diagram.edges.append(Edge(node, connector, hint=edges[0].hint, classes=("connector",)))
    for node, edges in arriving.items():
        connector = _connector(parents[node], f"from:{node.key}", "from", [edge.source for edge in edges])
        diagram.edges.append(Edge(connector, node, hint=edges[0].hint, classes=("connector",)))


def _connector(parent: Box, key: str, word: str, far: list[Node]) -> Node:
    more = f" +{len(far) - 1}" if len(far) > 1 else ""
    hint = f"{word} {', '.join(node.title for node in far[:12])}{' …' if len(far) > 12 else ''}"
    connector = Node(key, "connector", f"{word} {shortened(far[0].title, 22)}{more}", hint=hint, far=far[0].key)
    parent.children.append(connector)
    return connector


def _ranks(diagram: Diagram) -> dict[Node, int]:
    """Close to the ranks that Graphviz will give."""
    order = {node: index for index, node in enumerate(_ordered(diagram))}
    below: dict[Node, list[Node]] = {node: [] for node in order}
    above = dict.fromkeys(order, 0)
    for edge in diagram.edges:
        upper, lower = sorted((edge.source, edge.target), key=order.__getitem__)
        below[upper].append(lower)
        above[lower] += 1
    ranks = dict.fromkeys(order, 0)
    for node in order:
        for lower in below[node]:
            ranks[lower] = max(ranks[lower], ranks[node] + 1)
    for node in reversed(order):  # a side branch sinks to where it is used
        if below[node]:
            ranks[node] = min(ranks[lower] for lower in below[node]) - 1
    return ranks


def _ordered(diagram: Diagram) -> list[Node]:
    """Topologically. A cycle is entered at the node that comes first in the diagram."""
    nodes = diagram.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    waiting = [0] * len(nodes)
    users: list[list[int]] = [[] for _ in nodes]
    for edge in diagram.edges:
        waiting[numbers[edge.target]] += 1
        users[numbers[edge.source]].append(numbers[edge.target])
    ready = [number for number, count in enumerate(waiting) if not count]
    done: dict[int, None] = {}
    while len(done) < len(nodes):
        number = heapq.heappop(ready) if ready else next(n for n in range(len(nodes)) if n not in done)
        done[number] = None
        for user in users[number]:
            waiting[user] -= 1
            if not waiting[user] and user not in done:
                heapq.heappush(ready, user)
    return [nodes[number] for number in done]
