"""The setting that would fuse some ops, ready for JSON. The canvas asks for it after the reason, which is quick."""

from __future__ import annotations

from collections.abc import Sequence

from explorer.cost.payoff import payoffs_for
from explorer.explain.remedy import remedy_for
from explorer.explored import Explored
from explorer.partition.fuser import Payoffs, Remedies
from explorer.partition.grouping import Fuser, GroupedGraph, Search
from explorer.progress import Progress
from explorer.view.data.overview import Json, editable
from explorer.view.graph.shown import ShownGraph
from explorer.wording import as_arguments


class NeedsCompiling(Exception):
    """The search has to try a plan that takes long to make."""


def remedy(explored: Explored, shown: ShownGraph, ops: Sequence[str], progress: Progress | None) -> Json:
    """Search for the setting. With no `progress`, raise `NeedsCompiling` rather than take long."""

    def under(fuser: Fuser) -> GroupedGraph:
        def report(done: int, total: int, _stage: str) -> None:
            if not progress:
                raise NeedsCompiling
            progress(done, total, f"Trying {as_arguments(fuser.options)}")

        if not explored.ready(fuser):
            report(0, 1, "")
        return explored.grouping(fuser, report).graphs[shown.name]

    p = shown.partitioning
    return found_by(p.fuser.remedies(p, Search(under)), payoffs_for(shown.grouping, explored.grouping), shown, ops)


def found_by(remedies: Remedies, payoffs: Payoffs, shown: ShownGraph, ops: Sequence[str]) -> Json:
    found = remedy_for(shown.grouping, shown.partitioning, (shown.ops[name] for name in ops), remedies, payoffs)
    if not found.fuser:
        return {"text": found.sentence}
    rules = found.fuser.rules
    setting = {"rules": editable(rules)} if rules else {"options": found.fuser.options}
    return {"text": found.sentence, "change": found.change, **setting}
