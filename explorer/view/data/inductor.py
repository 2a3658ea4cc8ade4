"""What the canvas shows of Inductor's plan, where that is not what it shows of ours."""

from __future__ import annotations

from explorer.cost.differences import Difference, change_in, differences, group_text
from explorer.cost.groups import all_groups
from explorer.cost.traffic import total
from explorer.partition.grouping import Grouping
from explorer.partition.inductor_options import TOGGLES
from explorer.view.data.overview import Json
from explorer.view.graph.shown import ShownGraph

MAX_DIFFERENCES, MAX_GROUPS = 40, 8
FUSER_CHOICE = ("Inductor", "torch.compile's own decisions.")


def toggles() -> list[Json]:
    return [{"name": name, **toggle._asdict()} for name, toggle in TOGGLES.items()]


def change_across(before: Grouping, shown: ShownGraph) -> Json:
    """For a change of fuser, or of Inductor's options. The graphs differ, so ops are matched as in `compare`."""
    after, found = shown.grouping, differences(before, shown.grouping)
    change = change_in((len(all_groups(before)), len(all_groups(after))), (total(before).fused, total(after).fused))
    regrouped = (group for each in found for group in each.groups[1] if group.graph == shown.name)
    is_same_fuser = (before.inductor is None) == (after.inductor is None)
    return {
        "change": f"Since the last change{f', {shown.scope}' if shown.scope else ''}: {change}",
        "moved": [op for group in regrouped for op in group.ops] if is_same_fuser else [],
        "comparison": {
            "titles": [before.title, after.title],
            "count": len(found),
            "differences": list(map(_entry, found[:MAX_DIFFERENCES])),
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
