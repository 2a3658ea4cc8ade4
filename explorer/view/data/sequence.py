"""The graphs and breaks of a program that is in several pieces, ready for JSON."""

from __future__ import annotations

from explorer.capture.dynamo.breaks import Break
from explorer.view.data.overview import Json
from explorer.view.graph.shown import ShownGraph


def sequence_of(shown: ShownGraph) -> list[Json] | None:
    """None for one forward graph with no break, which needs no map."""
    if len(shown.order) == 1:
        return None
    partitionings = shown.grouping.graphs
    return [
        {"source": item.source, "text": item.origin.text(), "reason": item.reason}
        if isinstance(item, Break)
        else {"graphs": [{"name": name, "ops": len(partitionings[name].graph.ops)} for name in item]}
        for item in shown.order
    ]
