"""The pictures behind `Plan.to_svg` and `Plan.to_graphviz`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from explorer.partition.lookup import graph_named
from explorer.view.compose import compose, shows_state_at_first
from explorer.view.folding import LEVELS, MAX_NODES, Folding
from explorer.view.scene import Scene
from explorer.view.survey import Survey

if TYPE_CHECKING:
    from explorer.plan import Plan


def pictures_of(plan: Plan, graph: str | None, expand: bool) -> list[tuple[Survey, Scene]]:
    names = list(plan._partitionings) if graph is None else [graph_named(plan._partitionings, graph)]
    surveys = [Survey(plan, name) for name in names]
    return [(survey, compose(survey, _folding(survey, expand), shows_state_at_first(survey))) for survey in surveys]


def _folding(survey: Survey, expand: bool) -> Folding:
    outline = survey.outline
    if expand and len(outline.flow.pieces) <= MAX_NODES:
        return Folding(outline, outline.groups)
    return Folding.at_level(outline, LEVELS - 1 if expand else 0)
