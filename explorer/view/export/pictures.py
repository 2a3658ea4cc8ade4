"""The pictures behind `Plan.to_svg` and `Plan.to_graphviz`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from explorer.capture.dynamo.breaks import Break
from explorer.explain.sequence import reason_of, round_graph
from explorer.partition.grouping import Grouping
from explorer.partition.lookup import graph_named
from explorer.view.graph.compose import compose, shows_state_at_first
from explorer.view.graph.diagram import Diagram, shortened
from explorer.view.graph.folding import LEVELS, MAX_NODES, Folding
from explorer.view.graph.shown import ShownGraph

Picture = tuple[ShownGraph, Diagram]
_MAX_BREAK_LINES = 4


def pictures_of(grouping: Grouping, graph: str | None, expand: bool) -> list[Picture]:
    names = list(grouping.graphs) if graph is None else [graph_named(grouping.graphs, graph)]
    graphs = [ShownGraph(grouping, name) for name in names]
    return [(shown, compose(shown, _folding(shown, expand), shows_state_at_first(shown))) for shown in graphs]


def in_sequence(pictures: Sequence[Picture]) -> list[list[Picture] | Break]:
    """Each forward graph with its backward, and the breaks between. A lone picture has the breaks next to it."""
    by_name = {shown.name: (shown, diagram) for shown, diagram in pictures}
    first = pictures[0][0]
    order = round_graph(first.order, first.name) if len(pictures) == 1 else first.order
    return [item if isinstance(item, Break) else [by_name[name] for name in item] for item in order]


def break_lines(graph_break: Break, width: int) -> list[str]:
    """Its place, and then its line and reason, wrapped."""
    texts = graph_break.origin.text(), reason_of(graph_break)
    lines = (line for text in texts for line in textwrap.wrap(text, width, max_lines=_MAX_BREAK_LINES))
    return [f"graph break at {shortened(graph_break.source, 60)}", *lines]


def _folding(shown: ShownGraph, expand: bool) -> Folding:
    outline = shown.outline
    if expand and len(outline.flow.pieces) <= MAX_NODES:
        return Folding(outline, outline.groups)
    return Folding.at_level(outline, LEVELS - 1 if expand else 0)
