"""The pictures behind `Plan.to_svg` and `Plan.to_graphviz`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from explorer.capture.breaks import Break
from explorer.explain.sequence import reason_of, round_graph
from explorer.partition.lookup import graph_named
from explorer.view.graph.compose import compose, shows_state_at_first
from explorer.view.graph.folding import LEVELS, MAX_NODES, Folding
from explorer.view.graph.scene import Scene, shortened
from explorer.view.graph.survey import Survey

if TYPE_CHECKING:
    from explorer.plan import Plan

Picture = tuple[Survey, Scene]
_MAX_BREAK_LINES = 4


def pictures_of(plan: Plan, graph: str | None, expand: bool) -> list[Picture]:
    names = list(plan._grouping.graphs) if graph is None else [graph_named(plan._grouping.graphs, graph)]
    surveys = [Survey(plan, name) for name in names]
    return [(survey, compose(survey, _folding(survey, expand), shows_state_at_first(survey))) for survey in surveys]


def in_sequence(pictures: Sequence[Picture]) -> list[list[Picture] | Break]:
    """Each forward graph with its backward, and the breaks between. A lone picture has the breaks next to it."""
    by_name = {survey.name: (survey, scene) for survey, scene in pictures}
    first = pictures[0][0]
    order = round_graph(first.order, first.name) if len(pictures) == 1 else first.order
    return [item if isinstance(item, Break) else [by_name[name] for name in item] for item in order]


def break_lines(graph_break: Break, width: int) -> list[str]:
    """Its place, and then its line and reason, wrapped."""
    texts = graph_break.origin.text(), reason_of(graph_break)
    lines = (line for text in texts for line in textwrap.wrap(text, width, max_lines=_MAX_BREAK_LINES))
    return [f"graph break at {shortened(graph_break.source, 60)}", *lines]


def _folding(survey: Survey, expand: bool) -> Folding:
    outline = survey.outline
    if expand and len(outline.flow.pieces) <= MAX_NODES:
        return Folding(outline, outline.groups)
    return Folding.at_level(outline, LEVELS - 1 if expand else 0)
