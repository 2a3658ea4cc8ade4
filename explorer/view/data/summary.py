"""The summary line and the legend, in words."""

from __future__ import annotations

from explorer.cost.traffic import traffic
from explorer.explain.outline import counts_of
from explorer.results import tables
from explorer.results.values import baseline_of, is_unreliable
from explorer.view.data.runs import how_it_ran
from explorer.view.graph.shown import ShownGraph
from explorer.view.graph.svg import GLYPHS
from explorer.wording import counted, format_bytes


def summary_of(shown: ShownGraph) -> dict[str, str]:
    p, predicted = shown.partitioning, traffic(shown.partitioning)
    counts = counts_of(p)
    summary = {
        "counts": f"{shown.name}: {counts}" if shown.scope else counts,
        "traffic": f"predicted traffic {format_bytes(predicted.eager)} → {format_bytes(predicted.fused)}",
    }
    if breaks := shown.grouping.breaks:
        summary["breaks"] = counted(len(breaks), "graph break")
    if shown.timings and (row := shown.row):
        timings = shown.timings
        before, after = tables.duration(baseline_of(timings, row).wall.median), tables.duration(row.wall.median)
        what = f"wall time, {shown.scope}," if shown.scope else "wall time"
        summary["time"] = f"{timings.provenance} {what} {before} → {after} ({how_it_ran(row)}, {timings.hardware})"
        troubles = {
            "wrong result": row.is_wrong,
            f"{counted(len(row.fallbacks), 'partition')} fell back to eager": row.fallbacks,
            "unreliable times": is_unreliable(timings),
        }
        summary["warning"] = "; ".join(f"⚠ {text}" for text, holds in troubles.items() if holds)
    return summary


def legend_of(*shown: ShownGraph) -> list[tuple[str, str, str]]:
    """Each entry's style, glyph and words, for these graphs together."""
    labels = [each.partitioning.fuser.labels for each in shown]
    supports = {support: name for each in labels for support, name in each.supports.items()}
    entries = [*((support, GLYPHS[support], name) for support, name in supports.items()), ("view", "", "view")]
    if group := next((each.group for each in labels if each.group), None):
        entries += [("partition", "", group), ("cut", "", "cut, with its bytes")]
    if any(each.fell_back(partition) for each in shown for partition in each.measured):
        entries.append(("fallback", "⚠", "fell back to eager"))
    return entries
