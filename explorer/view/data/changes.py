"""What the canvas says of the last change of rules, options or fuser."""

from __future__ import annotations

from explorer.cost.change import Change, have_same_ops, moves_in_words
from explorer.cost.differences import Difference, change_in, group_text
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
    return {
        "change": f"{opening}: {change_in(change.kernels, change.bytes)}",
        "moved": moved,
        "comparison": {
            "titles": [old.title, new.title],
            "count": len(change.differences),
            "differences": list(map(_entry, change.differences[:MAX_DIFFERENCES])),
        },
    }


def _entry(found: Difference) -> Json:
    graph = (found.groups[1] or found.groups[0])[0].graph
    return {
        "place": found.place,
        "change": found.change,
        "cuts": found.cuts,
        "groups": [list(map(group_text, side[:MAX_GROUPS])) for side in found.groups],
        "hidden": [max(len(side) - MAX_GROUPS, 0) for side in found.groups],
        "graph": graph,
        "ops": list(dict.fromkeys(op for group in found.groups[1] if group.graph == graph for op in group.ops)),
    }
