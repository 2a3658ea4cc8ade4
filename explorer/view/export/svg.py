"""Standalone SVG: a summary, a legend, each forward graph beside its backward, and the breaks between."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from explorer.capture.dynamo.breaks import Break
from explorer.view import assets
from explorer.view.data.summary import legend_of, summary_of
from explorer.view.export.pictures import Picture, break_lines, in_sequence
from explorer.view.graph.diagram import shortened
from explorer.view.graph.layout import NOTE_WIDTH, TITLE_WIDTH, Rect, columns, lay_out
from explorer.view.graph.shown import ShownGraph
from explorer.view.graph.svg import draw, label, rectangle, text_of

MARGIN, LINE, GAP = 12, 17, 28


def to_svg(pictures: Sequence[Picture]) -> str:
    first = pictures[0][0]
    legend, width = _legend([shown for shown, _ in pictures])
    name = shortened(first.grouping.name)
    heading = textwrap.wrap(f"{name} {first.grouping.title}", int(width / TITLE_WIDTH))
    heading += filter(None, [summary_of(first).get("breaks")])
    parts = [label(0, LINE * number, line, "title") for number, line in enumerate(heading, 1)]
    top: float = LINE * len(heading) + 10
    parts.append(_moved(legend, 0, top))
    top += LINE + 6

    right = width
    for item in in_sequence(pictures):
        svg, across, down = _break(item, width) if isinstance(item, Break) else _side_by_side(item, width)
        parts.append(_moved(svg, 0, top))
        right, top = max(right, across), top + down + LINE
    width, height = right + 2 * MARGIN, top - LINE + 2 * MARGIN
    description = f"The graph of {name}: {summary_of(first)['counts']}"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="fx-static" role="img" data-format="1" width="{width:.0f}" '
        f'height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"><title>{text_of(description)}</title>'
        f'<style>{assets.static_styles()}</style><rect width="100%" height="100%" fill="{assets.colour("paper")}"/>'
        f"{_moved(''.join(parts), MARGIN, MARGIN - 4)}</svg>"
    )


def _side_by_side(pictures: Sequence[Picture], width: float) -> tuple[str, float, float]:
    parts, left, bottom = [], 0.0, 0.0
    for shown, diagram in pictures:
        layout = lay_out(diagram)
        room = max(layout.width, 300, width if len(pictures) == 1 else 0)
        summary = (text for name, text in summary_of(shown).items() if name != "breaks")
        lines = [line for text in summary for line in textwrap.wrap(text, int(room / NOTE_WIDTH))]
        parts += [label(left, LINE * number, line, "note") for number, line in enumerate(lines, 1)]
        start = LINE * (len(lines) + 1)
        parts.append(_moved(draw(diagram, layout, interactive=False), left + (room - layout.width) / 2, start))
        left, bottom = left + room + GAP, max(bottom, start + layout.height)
    return "".join(parts), left - GAP, bottom


def _break(graph_break: Break, width: float) -> tuple[str, float, float]:
    lines = break_lines(graph_break, int((width - 2 * MARGIN) / NOTE_WIDTH))
    height = LINE * len(lines) + MARGIN
    texts = (
        label(MARGIN, LINE * number, line, "note" if number > 1 else "title") for number, line in enumerate(lines, 1)
    )
    return f'<g class="fx-break">{rectangle(Rect(0, 0, width, height), 5)}{"".join(texts)}</g>', width, height


def _legend(shown: Sequence[ShownGraph]) -> tuple[str, float]:
    parts, x = [], 0.0
    for style, glyph, words in legend_of(*shown):
        mark = f'<path class="fx-line" d="M{x:.0f},7h20"/>' if style == "cut" else rectangle(Rect(x, 0, 20, 14), 3)
        mark += label(x + 6.5, 11, glyph, "glyph") if glyph else ""
        parts.append(f'<g class="fx-{style}">{mark}{label(x + 25, 11, words, "note")}</g>')
        x += 38 + columns(words) * NOTE_WIDTH
    return "".join(parts), x


def _moved(svg: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:.0f} {y:.0f})">{svg}</g>'
