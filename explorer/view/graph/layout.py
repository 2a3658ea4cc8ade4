"""Positions for a diagram. Graphviz sees only sizes, so no text of the user's reaches it and no font matters."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import graphviz

from explorer.errors import ExplorerError
from explorer.view.graph.diagram import Box, Diagram, Edge, Node

POINTS_PER_INCH = 72
TITLE_WIDTH, BOX_TITLE_WIDTH, NOTE_WIDTH = 7.3, 6.7, 6.4  # of one monospace character at 12, 11 and 10.5 pixels
PADDING, GLYPH = 9, 14
# The default ranking can leave a labelled edge between two boxes flat, on which Graphviz aborts the process.
# newrank is slow only on long edges, and those are connectors by now.
SAFE_RANKING = {"newrank": "true", "nslimit": "8"}

Point = tuple[float, float]


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Route(NamedTuple):
    curve: list[Point]  # cubic Bézier segments, from source to target
    tip: Point
    label: Point | None


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    rects: dict[Node | Box, Rect]
    routes: dict[Edge, Route]


def run_graphviz(source: str, output: str) -> str:
    try:
        import pygraphviz
    except ImportError as error:
        raise ExplorerError(
            f"pygraphviz, which lays out the graph, failed to import: {error}. It needs glib and X11 libraries that "
            "slim systems lack. On Debian or Ubuntu: apt-get install libglib2.0-0 libx11-6 libxext6 libxrender1 "
            "libexpat1. On Fedora: dnf install glib2 libX11 libXext libXrender expat."
        ) from error
    graph = pygraphviz.AGraph(string=source)
    try:
        return graph.draw(format=output, prog="dot").decode()  # type: ignore[no-any-return]
    finally:
        graph.close()


def columns(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def size_of(node: Node) -> Point:
    if node.kind == "connector":
        return columns(node.title) * NOTE_WIDTH + 2 * PADDING, 18
    first = columns(node.title) * TITLE_WIDTH + (columns(node.note) + 1) * NOTE_WIDTH * bool(node.note)
    first += 0 if node.kind == "end" else GLYPH
    height = (22 if node.kind == "end" else 25) + 15 * bool(node.detail) + 7 * bool(node.mix)
    return max(first, columns(node.detail) * NOTE_WIDTH) + 2 * PADDING, height


def lay_out(diagram: Diagram) -> Layout:
    items = list(diagram.root.walk())
    names = {item: f"{'cluster_' if isinstance(item, Box) else 'n'}{number}" for number, item in enumerate(items)}
    dot = graphviz.Digraph(
        graph_attr={"nodesep": "0.2", "ranksep": "0.25", "labeljust": "l", **SAFE_RANKING},
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"arrowsize": "0.55"},
    )
    _add_children(dot, diagram.root, names)
    for number, edge in enumerate(diagram.edges):
        attributes = {"id": str(number), "weight": "4" if "connector" in edge.classes else "1"}
        if edge.label:
            attributes["label"] = _blank(columns(edge.label) * NOTE_WIDTH + 8, 12)
        if edge.points_up:
            dot.edge(names[edge.target], names[edge.source], dir="back", **attributes)
        else:
            dot.edge(names[edge.source], names[edge.target], **attributes)
    for upper, lower in _tethers(diagram):
        dot.edge(names[upper], names[lower], style="invis")

    result = _placed(dot.source)
    _, _, width, height = _numbers(result["bb"])
    placed = {item["name"]: item for item in result.get("objects", ())}
    rects: dict[Node | Box, Rect] = {}
    for item, name in names.items():
        if isinstance(item, Box):
            left, bottom, right, top = _numbers(placed[name]["bb"])
            rects[item] = Rect(left, height - top, right - left, top - bottom)
        else:
            (x, y), (across, down) = _point(placed[name]["pos"], height), size_of(item)
            rects[item] = Rect(x - across / 2, y - down / 2, across, down)
    routed = {int(edge["id"]): edge for edge in result.get("edges", ()) if "id" in edge}
    routes = {edge: _route(edge, routed[number], rects, height) for number, edge in enumerate(diagram.edges)}
    return Layout(width, height, rects, routes)


@lru_cache(maxsize=16)
def _placed(source: str) -> Any:
    """Pictures that differ only in their words, as those of two settings may, are laid out once."""
    return json.loads(run_graphviz(source, "json0"))


def _add_children(dot: graphviz.Digraph, box: Box, names: dict[Node | Box, str]) -> None:
    for child in box.children:
        if isinstance(child, Box):
            cluster = graphviz.Digraph(names[child])
            cluster.attr(label=_blank(columns(child.title) * BOX_TITLE_WIDTH + GLYPH, 12), margin="8")
            _add_children(cluster, child, names)
            dot.subgraph(cluster)
        else:
            width, height = (f"{side / POINTS_PER_INCH:.3f}" for side in size_of(child))
            dot.node(names[child], width=width, height=height)


def _tethers(diagram: Diagram) -> Iterator[tuple[Node, Node]]:
    """Joins the unconnected parts of each box. A loose one would float to the top, and stretch the box with it."""
    parts = {node: [node] for node in diagram.nodes}

    def join(a: Node, b: Node) -> bool:
        small, large = sorted((parts[a], parts[b]), key=len)
        if small is large:
            return False
        large += small
        parts.update(dict.fromkeys(small, large))
        return True

    for edge in diagram.edges:
        join(edge.source, edge.target)
    for box in reversed(diagram.boxes):
        inside = [item for item in box.walk() if isinstance(item, Node)]
        anchor = max(inside, key=lambda node: len(parts[node]))
        yield from ((node, anchor) for node in inside if join(node, anchor))


def _blank(width: float, height: float) -> str:
    return f'<<TABLE FIXEDSIZE="TRUE" WIDTH="{width:.0f}" HEIGHT="{height}" BORDER="0"><TR><TD></TD></TR></TABLE>>'


def _route(edge: Edge, routed: dict[str, str], rects: dict[Node | Box, Rect], height: float) -> Route:
    label = _point(routed["lp"], height) if "lp" in routed else None
    if "pos" not in routed:  # Graphviz gives up on an edge now and then
        source, target = rects[edge.source], rects[edge.target]
        start, tip = (source.x + source.width / 2, source.y + source.height), (target.x + target.width / 2, target.y)
        end = tip[0], tip[1] - 6
        return Route([start, start, end, end], tip, label)
    arrow, *points = routed["pos"].split()
    curve = [_point(point, height) for point in points]
    return Route(curve[::-1] if edge.points_up else curve, _point(arrow[2:], height), label)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _point(text: str, height: float) -> Point:
    x, y = _numbers(text)
    return x, height - y
