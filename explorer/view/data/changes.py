"""What the canvas says of the last change of rules, options or fuser."""

from __future__ import annotations

from explorer.cost.change import Change, have_same_ops, moves_in_words, places_in_words, time_in_words
from explorer.cost.change_text import LINES_SHOWN, NOWHERE, WHERE, rest_of
from explorer.cost.differences import Difference, change_in, group_text
from explorer.cost.line_changes import LineChange, largest
from explorer.view.data.compared import tables_of
from explorer.view.data.overview import Json
from explorer.view.data.runs import measured_change
from explorer.view.graph.shown import ShownGraph

MAX_DIFFERENCES, MAX_GROUPS = 40, 8


def change_part(change: Change, before: ShownGraph | None, shown: ShownGraph) -> Json:
    """`before` is the same graph before the change, if there was one. Only a change of rules needs no comparison."""
    old, new = change.groupings
    opening = f"Since the last change, {shown.scope}" if shown.scope else "Since the last change"
    moved = list(change.moved[shown.name]) if old.fuser.name == new.fuser.name else []
    if new.fuser.rules and have_same_ops(old, new):
        words = [moves_in_words(change), measured_change(before.own_timings if before else None, shown.own_timings)]
        return {"change": f"{opening}: {', '.join(filter(None, words))}", "moved": moved}
    words = [time_in_words(change), change_in(change.kernels, change.bytes)]
    timings = before.own_timings if before else None, shown.own_timings
    tables = tables_of(change, timings, (before.traces() if before else (), shown.traces()))
    lines = largest(change.lines, LINES_SHOWN)
    return {
        "change": f"{opening}: {', '.join(filter(None, words))}",
        "moved": moved,
        "comparison": {
            "titles": [old.title, new.title],
            "tables": [[title, [[each.name, each.values, each.change] for each in totals]] for title, totals in tables],
            "linesTitle": f"{WHERE}:" if lines else NOWHERE,
            "lines": list(map(_line, lines)),
            "moreLines": f"And {rest_of(change.lines, lines)}." if len(change.lines) > len(lines) else "",
            "cutsTitle": places_in_words(change),
            "count": len(change.differences),
            "differences": list(map(_entry, change.differences[:MAX_DIFFERENCES])),
        },
    }


def _line(line: LineChange) -> Json:
    graph, ops = next(iter(line.ops.items()), (None, ()))
    change = f"{line.total.step}: {line.total.values}"
    return {"place": line.place, "text": line.text, "change": change, "graph": graph, "ops": list(ops)}


def _entry(found: Difference) -> Json:
    graph = (found.groups[1] or found.groups[0])[0].graph
    return {
        "place": found.place,
        "change": found.change,
        "reason": found.reason,
        "cuts": found.cuts,
        "groups": [list(map(group_text, side[:MAX_GROUPS])) for side in found.groups],
        "hidden": [max(len(side) - MAX_GROUPS, 0) for side in found.groups],
        "graph": graph,
        "ops": list(dict.fromkeys(op for group in found.groups[1] if group.graph == graph for op in group.ops)),
    }
