"""The state behind the canvas: which plan and graph it shows, and how far unfolded. It needs no browser."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from explorer.cost.change import Change
from explorer.explored import Explored
from explorer.partition.grouping import Grouping
from explorer.partition.lookup import graph_named
from explorer.partition.rules import Rules
from explorer.view.data import answers
from explorer.view.data.budget import advice, budget
from explorer.view.data.changes import change_part
from explorer.view.data.code import code_views
from explorer.view.data.memory import memory
from explorer.view.data.overview import Json, picture_of, plan_part
from explorer.view.data.replay import replay_step
from explorer.view.data.runs import Runs
from explorer.view.data.sequence import sequence_of
from explorer.view.data.source.answer import source
from explorer.view.graph.compose import compose, shows_state_at_first
from explorer.view.graph.diagram import Diagram
from explorer.view.graph.folding import Folding
from explorer.view.graph.shown import ShownGraph

MAX_OPS_AHEAD = 5000  # above this, one step of working ahead would hold up a cell for a second
KEPT = 32  # of each thing that is worked out

QUESTIONS: dict[str, Callable[..., Json]] = {
    "index": answers.index,
    "op": answers.op_details,
    "placement": answers.placement,
    "why": answers.answer,
    "partition": answers.partition_details,
    "replay": replay_step,
    "code": code_views,
    "budget": budget,
    "memory": memory,
    "source": source,
}


class ViewState:
    def __init__(self, explored: Explored, grouping: Grouping) -> None:
        self.explored, self.grouping = explored, grouping
        self.rules = grouping.fuser.rules or Rules()  # those to go back to from a fuser that has none
        self.graph = next(iter(grouping.graphs))
        self._previous: Grouping | None = None
        self._foldings: dict[str, Folding] = {}
        self._shows_state: bool | None = None
        self.traces_read = 0  # since it was made, so that the canvas asks again
        self.set_runs(Runs())

    def set_runs(self, runs: Runs) -> None:
        """Times are drawn into everything, so all is worked out anew."""
        self.runs = runs
        kept = lru_cache(KEPT)
        self._shown = kept(self._new_shown)
        self._plan_part = kept(lambda shown: plan_part(shown) | {"sequence": sequence_of(shown)})
        self._picture = kept(lambda shown, keys, state: picture_of(shown, Folding(shown.outline, keys), state))
        self._change_part = kept(self._change)

    def shown(self, graph: str | None = None) -> ShownGraph:
        return self._shown(self.grouping, graph or self.graph)

    @property
    def folding(self) -> Folding:
        self._foldings[self.graph] = self._folding_for(self.shown())
        return self._foldings[self.graph]

    def overview(self) -> Json:
        return self._overview(self._previous, self.shown(), self.folding) | {"traces": self.traces_read}

    def diagram(self, graph: str | None = None) -> tuple[ShownGraph, Diagram]:
        """A graph as it is folded here."""
        shown = self.shown(graph)
        return shown, compose(shown, self._folding_for(shown), self._has_state(shown))

    def ahead(self) -> Iterator[object]:
        """Works out, a step at a time, what each setting of the three main rules would show. The nearest come first."""
        rules = self.grouping.fuser.rules
        if rules and rules.supported_by:
            return
        if sum(len(p.graph.ops) for p in self.grouping.graphs.values()) > MAX_OPS_AHEAD:
            return
        for fuser in self.grouping.fuser.variants()[1:]:
            yield (shown := self._shown(self.explored.grouping(fuser), self.graph))
            yield self._overview(self.grouping, shown, self._folding_for(shown))

    def set_grouping(self, grouping: Grouping) -> None:
        if grouping is self.grouping:
            return
        graph = self.graph if self.graph in grouping.graphs else next(iter(grouping.graphs))
        self._plan_part(self._shown(grouping, graph))  # the slow part comes first, so that an interrupt changes nothing
        if grouping.fuser.name != self.grouping.fuser.name:
            self._foldings.clear()
        self._previous, self.grouping = self.grouping, grouping
        self.rules = grouping.fuser.rules or self.rules
        self.graph = graph

    def ask(self, question: str, graph: str, **details: Any) -> Json:
        return QUESTIONS[question](self.shown(graph), **details)

    def advice(self, card: str | None) -> Json:
        return advice(self.grouping, self.explored.grouping, card, self.explored.known())

    def act(self, action: str, **details: Any) -> None:
        """Change which graph is shown, or how."""
        match action:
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
            case "level" if details["level"]:
                self.folding.expand()
            case "level":
                self._foldings.pop(self.graph, None)
            case _:
                raise KeyError(action)

    def _new_shown(self, grouping: Grouping, graph: str) -> ShownGraph:
        traces = partial(self.explored.measurements_of, grouping)
        return ShownGraph(grouping, graph, self.runs.timings_of(grouping), traces)

    def _overview(self, previous: Grouping | None, shown: ShownGraph, folding: Folding) -> Json:
        state = self._has_state(shown)
        parts = self._plan_part(shown) | self._change_part(previous, shown)
        return parts | {"picture": self._picture(shown, folding.keys, state), "showsState": state, "nextLevel": 1}

    def _change(self, previous: Grouping | None, shown: ShownGraph) -> Json:
        if previous is None:
            return {"change": None, "moved": []}
        before = self._shown(previous, shown.name) if shown.name in previous.graphs else None
        return change_part(Change(previous, shown.grouping), before, shown)

    def _folding_for(self, shown: ShownGraph) -> Folding:
        known = self._foldings.get(shown.name)
        if known is None:
            return Folding.at_level(shown.outline, 0)
        return known if known.outline is shown.outline else known.carried_to(shown.outline)

    def _has_state(self, shown: ShownGraph) -> bool:
        return shows_state_at_first(shown) if self._shows_state is None else self._shows_state
