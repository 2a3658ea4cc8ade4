"""The state behind the canvas: which plan and graph it shows, and how far unfolded. It needs no browser."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from explorer.cost.traffic import diff_of
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.partition.lookup import graph_named
from explorer.partition.rules import Rules
from explorer.results.timings import Timings
from explorer.view.data import answers
from explorer.view.data.code import code_views
from explorer.view.data.overview import Json, change_part, picture_of, plan_part
from explorer.view.data.replay import replay_step
from explorer.view.data.sequence import sequence_of
from explorer.view.graph.compose import shows_state_at_first
from explorer.view.graph.folding import LEVELS, Folding
from explorer.view.graph.shown import ShownGraph

QUESTIONS: dict[str, Callable[..., Json]] = {
    "index": answers.index,
    "op": answers.op_details,
    "placement": answers.placement,
    "why": answers.answer,
    "partition": answers.partition_details,
    "replay": replay_step,
    "code": code_views,
}


class ViewState:
    def __init__(self, captured: Captured, grouping: Grouping) -> None:
        self.captured, self.grouping = captured, grouping
        self.timings: Timings | None = None
        self.graph = next(iter(grouping.graphs))
        self._previous: Grouping | None = None
        self._graphs: dict[str, ShownGraph] = {}
        self._foldings: dict[str, Folding] = {}
        self._parts: dict[str, Json] = {}
        self._levels: dict[str, int] = {}
        self._shows_state: bool | None = None

    def shown(self, graph: str) -> ShownGraph:
        if graph not in self._graphs:
            self._graphs[graph] = ShownGraph(self.grouping, graph, self.timings)
        return self._graphs[graph]

    @property
    def folding(self) -> Folding:
        outline, known = self.shown(self.graph).outline, self._foldings.get(self.graph)
        if known is None or known.outline is not outline:
            self._foldings[self.graph] = known.carried_to(outline) if known else Folding.at_level(outline, 0)
        return self._foldings[self.graph]

    @property
    def shows_state(self) -> bool:
        return shows_state_at_first(self.shown(self.graph)) if self._shows_state is None else self._shows_state

    def overview(self) -> Json:
        shown = self.shown(self.graph)
        if self.graph not in self._parts:
            before = self._previous and ShownGraph(self._previous, self.graph, self.timings).row
            seconds = (before.wall.median, shown.row.wall.median) if before and shown.row else None
            diff = diff_of(self._previous, self.grouping, seconds) if self._previous else None
            self._parts[self.graph] = (
                plan_part(shown, self.captured.subject.recompute)
                | change_part(diff, shown)
                | {"sequence": sequence_of(shown)}
            )
        return self._parts[self.graph] | {
            "picture": picture_of(shown, self.folding, self.shows_state),
            "showsState": self.shows_state,
            "nextLevel": min(self._levels.get(self.graph, 0) + 1, LEVELS - 1),
        }

    def set_rules(self, rules: Rules) -> None:
        grouping = self.captured.grouping(self.captured.check(rules))
        if grouping is not self.grouping:
            self._previous, self.grouping = self.grouping, grouping
            self._graphs, self._parts = {}, {}

    def add_timings(self, timings: Timings) -> None:
        """Earlier rows stay, unless the program has changed under them."""
        is_same = self.timings is not None and self.timings.fingerprint == timings.fingerprint
        self.timings, self._parts = (self.timings if self.timings and is_same else timings).merged(timings), {}
        for shown in self._graphs.values():
            shown.attach(self.timings)

    def ask(self, question: str, graph: str, **details: Any) -> Json:
        return QUESTIONS[question](self.shown(graph), **details)

    def act(self, action: str, **details: Any) -> None:
        """What the canvas can change."""
        match action:
            case "rules":
                settings = dict(details["settings"])
                kept = self.grouping.rules.supported_by if settings.pop("supported_by", None) else None
                self.set_rules(Rules(**settings, supported_by=kept))
            case "graph":
                self.graph = graph_named(self.grouping.graphs, details["name"])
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
