"""The setting that would fuse some ops, ready for JSON. The canvas asks for it after the reason, which is quick."""

from __future__ import annotations

from collections.abc import Sequence

from explorer.explain.reasons import AnyRemedies, remedies_for
from explorer.explain.remedy import confined
from explorer.partition.captured import Captured
from explorer.partition.grouping import GroupedGraph
from explorer.partition.inductor_options import Options, as_arguments
from explorer.partition.lookup import names_repeat
from explorer.progress import Progress
from explorer.view.data.overview import Json, editable
from explorer.view.graph.shown import ShownGraph


class NeedsCompiling(Exception):
    """The search has to try a plan of Inductor's that has not been made."""


def remedy(captured: Captured, shown: ShownGraph, ops: Sequence[str], progress: Progress | None) -> Json:
    """Search for the setting. With no `progress`, raise `NeedsCompiling` rather than take long."""

    def under(options: Options) -> GroupedGraph:
        def report(done: int, total: int, _stage: str) -> None:
            if not progress:
                raise NeedsCompiling
            progress(done, total, f"Trying {as_arguments(options)}")

        if options not in captured.inductor.known:
            report(0, 1, "")
        grouping = captured.inductor.known.get(options) or captured.inductor.grouping(options, report)
        return grouping.graphs[shown.name]

    return found_by(remedies_for(shown.partitioning, under=under), shown, ops)


def found_by(remedies: AnyRemedies, shown: ShownGraph, ops: Sequence[str]) -> Json:
    found = remedies.find(sorted({shown.ops[name] for name in ops}))
    if names_repeat(shown.grouping.graphs):
        found = confined(found, shown.partitioning)
    reply: Json = {"text": found.sentence}
    if found.rules:
        reply |= {"rules": editable(found.rules), "change": found.change}
    if found.options:
        reply |= {"options": dict(found.options), "change": found.change}
    return reply
