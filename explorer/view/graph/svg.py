"""A laid-out diagram as SVG. It has no ids, which would collide between outputs; graph.css gives the colours."""

from __future__ import annotations

import math
from html import escape

from explorer.view.graph.diagram import Box, Diagram, Edge, Node, printable
from explorer.view.graph.layout import BOX_TITLE_WIDTH, GLYPH, PADDING, Layout, Rect, Route, columns

GLYPHS = {"nvprims": "●", "nvfuser": "◆", "none": "✕", "generated": "●", "library": "■", "free": "○", "uncompiled": "▲"}


def draw(diagram: Diagram, layout: Layout, *, interactive: bool) -> str:
    """The contents of an <svg>. An interactive one has what the canvas needs to tie elements to ops."""
    numbers = {item: number for number, item in enumerate(diagram.root.walk())}

    def group(classes: list[str], item: Node | Box | Edge, hint: str, body: str) -> str:
        data = ""
        if interactive and isinstance(item, Edge):
            data = f' data-from="{numbers[item.source]}" data-to="{numbers[item.target]}"'
        elif interactive and not isinstance(item, Edge):
            data = f' data-item="{numbers[item]}"'
        title = f"<title>{text_of(hint)}</title>" if hint and interactive else ""
        return f'<g class="{" ".join(f"fx-{name}" for name in (*classes, *item.classes))}"{data}>{title}{body}</g>'

    boxes = [group(["box", box.kind], box, "", rectangle(layout.rects[box], 8)) for box in diagram.boxes]
    edges = [group(["edge"], edge, edge.hint, _edge(edge, layout.routes[edge], interactive)) for edge in diagram.edges]
    nodes = [
        group(["node", node.kind, *filter(None, [node.support])], node, node.hint, _node(node, layout.rects[node]))
        for node in diagram.nodes
    ]
    # Titles go last, so that edges pass behind them.
    titles = [
        group(["box-title", box.kind], box, "", _title(box, layout.rects[box], interactive)) for box in diagram.boxes
    ]
    return "".join([*boxes, *edges, *titles, *nodes])


def text_of(text: str) -> str:
    return escape("\n".join(map(printable, text.split("\n"))))


def rectangle(rect: Rect, radius: float, name: str = "shape") -> str:
    x, y, width, height = rect
    return f'<rect class="fx-{name}" x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="{radius}"/>'


def label(x: float, y: float, text: str, name: str, note: str = "") -> str:
    beside = f'<tspan class="fx-note" dx="6">{text_of(note)}</tspan>' if note else ""
    return f'<text class="fx-{name}" x="{x:.1f}" y="{y:.1f}">{text_of(text)}{beside}</text>'


def _title(box: Box, rect: Rect, interactive: bool) -> str:
    x, y = rect.x + 8, rect.y + 15
    indent = GLYPH + 2 if interactive else 0
    plate = rectangle(Rect(x + indent - 2, y - 10, columns(box.title) * BOX_TITLE_WIDTH + 4, 13), 2, "plate")
    title = plate + label(x + indent, y, box.title, "title")
    if not interactive:
        return title
    button = rectangle(Rect(x - 3, y - 12, 15, 15), 3, "close") + label(x + 1, y, "−", "glyph")
    return button + title


def _node(node: Node, rect: Rect) -> str:
    x, y = rect.x + PADDING, rect.y
    if node.kind == "connector":
        return rectangle(rect, 9) + label(x, y + 12.5, node.title, "note")
    detail = label(x, y + (29 if node.kind == "end" else 31), node.detail, "note") if node.detail else ""
    if node.kind == "end":
        return rectangle(rect, 11) + label(x, y + 15, node.title, "title", node.note) + detail
    parts = []
    if node.kind == "series":
        parts += [rectangle(rect._replace(x=rect.x + step, y=rect.y - step), 5, "sheet") for step in (6, 3)]
    parts += [
        rectangle(rect, 5),
        label(x - 1, y + 16.5, GLYPHS[node.support] if node.support else "+", "glyph"),
        label(x + GLYPH, y + 16.5, node.title, "title", node.note),
        detail,
    ]
    total = sum(node.mix.values())
    for support in (support for support in GLYPHS if support in node.mix):
        width = (rect.width - 2 * PADDING) * node.mix[support] / total
        parts.append(rectangle(Rect(x, y + rect.height - 9, max(width - 1, 1), 4), 1, f"share fx-{support}"))
        x += width
    return "".join(parts)


def _edge(edge: Edge, route: Route, interactive: bool) -> str:
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in route.curve)
    path = f"M{start}C{' '.join(rest)}"
    (x, y), (tip_x, tip_y) = route.curve[-1], route.tip
    length = math.hypot(tip_x - x, tip_y - y) or 1
    across, down = 3 * (y - tip_y) / length, 3 * (tip_x - x) / length
    head = f"M{tip_x:.1f},{tip_y:.1f}L{x + across:.1f},{y + down:.1f} {x - across:.1f},{y - down:.1f}z"
    body = f'<path class="fx-line" d="{path}"/><path class="fx-head" d="{head}"/>'
    if interactive:
        body += f'<path class="fx-hit" d="{path}"/>'
    if route.label:
        body += label(route.label[0], route.label[1] + 4, edge.label, "bytes")
    return body
