"""The state behind the canvas: which plan and graph it shows, and how far unfolded. It needs no browser."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from explorer.partition.lookup import graph_named
from explorer.partition.rules import Rules
from explorer.results.timings import Timings
from explorer.view.data import cards
from explorer.view.data.code import code_views
from explorer.view.data.frame import Json, change_part, picture_of, plan_part
from explorer.view.data.sequence import sequence_of
from explorer.view.export.still import still
from explorer.view.graph.compose import compose, shows_state_at_first
from explorer.view.graph.folding import LEVELS, Folding
from explorer.view.graph.survey import Survey

if TYPE_CHECKING:
    from explorer.plan import Plan

QUESTIONS: dict[str, Callable[..., Json]] = {
    "index": cards.index,
    "op": cards.op_card,
    "placement": cards.placement,
    "why": cards.answer,
    "partition": cards.partition_card,
    "replay": cards.replay_step,
    "code": code_views,
}


class Session:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.timings: Timings | None = None
        self.graph = next(iter(plan._grouping.graphs))
        self._previous: Plan | None = None
        self._surveys: dict[str, Survey] = {}
        self._foldings: dict[str, Folding] = {}
        self._parts: dict[str, Json] = {}
        self._levels: dict[str, int] = {}
        self._shows_state: bool | None = None

    def survey(self, graph: str) -> Survey:
        if graph not in self._surveys:
            self._surveys[graph] = Survey(self.plan, graph, self.timings)
        return self._surveys[graph]

    @property
    def folding(self) -> Folding:
        outline, known = self.survey(self.graph).outline, self._foldings.get(self.graph)
        if known is None or known.outline is not outline:
            self._foldings[self.graph] = known.carried_to(outline) if known else Folding.at_level(outline, 0)
        return self._foldings[self.graph]

    @property
    def shows_state(self) -> bool:
        return shows_state_at_first(self.survey(self.graph)) if self._shows_state is None else self._shows_state

    def frame(self) -> Json:
        survey = self.survey(self.graph)
        if self.graph not in self._parts:
            diff = self._previous.diff(self.plan) if self._previous else None
            self._parts[self.graph] = plan_part(survey) | change_part(diff, survey) | {"sequence": sequence_of(survey)}
        return self._parts[self.graph] | {
            "picture": picture_of(survey, self.folding, self.shows_state),
            "showsState": self.shows_state,
            "nextLevel": min(self._levels.get(self.graph, 0) + 1, LEVELS - 1),
        }

    def still(self) -> str:
        survey = self.survey(self.graph)
        return still([(survey, compose(survey, self.folding, self.shows_state))])

    def set_rules(self, rules: Rules) -> None:
        plan = self.plan.program.partition(rules)
        if plan is not self.plan:
            self._previous, self.plan = self.plan, plan
            self._surveys, self._parts = {}, {}

    def add_timings(self, timings: Timings) -> None:
        """Earlier rows stay, unless the program has changed under them."""
        is_same = self.timings is not None and self.timings.fingerprint == timings.fingerprint
        self.timings, self._parts = (self.timings if self.timings and is_same else timings).merged(timings), {}
        for survey in self._surveys.values():
            survey.attach(self.timings)

    def ask(self, question: str, graph: str, **details: Any) -> Json:
        return QUESTIONS[question](self.survey(graph), **details)

    def act(self, action: str, **details: Any) -> None:
        """What the canvas can change."""
        match action:
            case "rules":
                settings = dict(details["settings"])
                kept = self.plan.rules.supported_by if settings.pop("supported_by", None) else None
                self.set_rules(Rules(**settings, supported_by=kept))
            case "graph":
                self.graph = graph_named(self.plan._grouping.graphs, details["name"])
            case "open":
                self.folding.open(details["key"])
            case "close":
                self.folding.close(details["key"])
            case "reveal":
                self.folding.reveal(details["ops"], inside_partitions=details["insidePartitions"])
            case "state":
                self._shows_state = details["show"]
            case "level":
                self._set_level(details["level"])
            case _:
                raise KeyError(action)

    def _set_level(self, level: int) -> None:
        before, outline = self.folding.keys, self.folding.outline
        folding = Folding.at_level(outline, level)
        if 0 < level < LEVELS - 1 and folding.keys <= before:  # a press must open something
            level, folding = LEVELS - 1, Folding.at_level(outline, LEVELS - 1)
        self._levels[self.graph], self._foldings[self.graph] = level, folding
