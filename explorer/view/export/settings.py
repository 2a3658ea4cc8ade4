"""One plan under each setting of the main rules, as a saved page shows it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.explored import Explored
from explorer.files import PathLike
from explorer.fusers.offered import RULE_CHOICES
from explorer.partition.grouping import Fuser, Grouping
from explorer.trace.measured import Measured
from explorer.view.data.overview import Json
from explorer.view.data.runs import Runs
from explorer.view.export.limits import Limits, limits_of
from explorer.view.export.twins import Twins
from explorer.view.graph.shown import ShownGraph

Move = tuple[int, int]  # from one setting to another


@dataclass(frozen=True)
class Saving:
    """What all archives of a page are made from. `report` is told what is being worked out, and may raise to stop."""

    explored: Explored
    runs: Runs
    gpu: PathLike | None
    report: Callable[[str], None]

    def shown(self, grouping: Grouping, graph: str, traces: Sequence[Measured] = ()) -> ShownGraph:
        """A page has no controls for options, so it also shows a plan that ran with others, and names them."""
        shown = ShownGraph(grouping, graph, self.runs.timings_of(grouping), lambda: traces)
        if shown.row:
            return shown
        return ShownGraph(grouping, graph, replace(self.runs, options=None).timings_of(grouping), shown.traces)


class Setting(NamedTuple):
    """`rules` has the main ones. `twin` stands in for `grouping` wherever only its partitions count."""

    rules: Json
    grouping: Grouping
    twin: Grouping
    graphs: dict[str, ShownGraph]
    limits: Limits

    @property
    def first_graph(self) -> ShownGraph:
        return next(iter(self.graphs.values()))


class Settings:
    """`all` starts with the grouping's own."""

    def __init__(self, saving: Saving, grouping: Grouping) -> None:
        self.saving, self._twins = saving, Twins()
        own = saving.explored.measurements_of(grouping)
        in_eager = [each for each in own if each.is_eager]  # no rule changes these, so they are placed once
        others = map(saving.explored.grouping, grouping.fuser.variants()[1:])
        self._first_rules = _main_rules(grouping)
        self.all = [self._setting(grouping, own), *(self._setting(other, in_eager) for other in others)]

    def moves_of_one_rule(self) -> set[Move]:
        pairs = itertools.permutations(enumerate(self.all), 2)
        return {(old, new) for (old, before), (new, after) in pairs if _distance(before.rules, after.rules) == 1}

    def twin_under(self, fuser: Fuser) -> Grouping:
        """A grouping with the partitions that `fuser` gives, which may have been priced already."""
        twin = next((each.twin for each in self.all if each.grouping.fuser == fuser), None)
        return twin or self.saving.explored.grouping(fuser)

    def _setting(self, grouping: Grouping, traces: Sequence[Measured]) -> Setting:
        graphs = {name: self.saving.shown(grouping, name, traces) for name in grouping.graphs}
        rules, has_run = _main_rules(grouping), any(shown.row for shown in graphs.values())
        limits = limits_of(grouping, distance=_distance(self._first_rules, rules), has_run=has_run)
        return Setting(rules, grouping, self._twins.of(grouping), graphs, limits)


def _main_rules(grouping: Grouping) -> Json:
    rules = grouping.fuser.rules
    return {name: getattr(rules, name) for name in RULE_CHOICES} if rules else {}


def _distance(a: Json, b: Json) -> int:
    return len(a.items() - b.items())
