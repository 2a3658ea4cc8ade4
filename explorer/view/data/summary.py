"""The summary line and the legend, in words."""

from __future__ import annotations

from explorer.cost.traffic import traffic
from explorer.explain.outline import launch_counts
from explorer.results import tables
from explorer.results.timings import Timings
from explorer.view.data.runs import how_it_ran
from explorer.view.graph.compose import INDUCTOR_NAMES, SUPPORT_NAMES
from explorer.view.graph.shown import ShownGraph
from explorer.view.graph.svg import GLYPHS
from explorer.wording import counted, format_bytes


def summary_of(shown: ShownGraph) -> dict[str, str]:
    p, predicted = shown.partitioning, traffic(shown.partitioning)
    eager = len(p.graph.ops) - len({op for ops in p.partition_ops for op in ops})
    counts = f"{counted(len(p.graph.ops), 'op')} → {counted(len(p.partitions), 'partition')} + {eager:,} eager"
    if p.inductor:
        counts = f"{counted(len(p.graph.ops), 'op')} → {launch_counts(p)}"
    summary = {
        "counts": f"{shown.name}: {counts}" if shown.scope else counts,
        "traffic": f"predicted traffic {format_bytes(predicted.eager)} → {format_bytes(predicted.fused)}",
    }
    if breaks := shown.grouping.breaks:
        summary["breaks"] = counted(len(breaks), "graph break")
    if shown.timings and (row := shown.row):
        timings = shown.timings
        before, after = tables.duration(timings._baseline_of(row).wall.median), tables.duration(row.wall.median)
        what = f"wall time, {shown.scope}," if shown.scope else "wall time"
        summary["time"] = f"{timings.provenance} {what} {before} → {after} ({how_it_ran(row)}, {timings.hardware})"
        troubles = {
            "wrong result": row.is_wrong,
            f"{counted(len(row.fallbacks), 'partition')} fell back to eager": row.fallbacks,
            "unreliable times": _is_unreliable(timings),
        }
        summary["warning"] = "; ".join(f"⚠ {text}" for text, holds in troubles.items() if holds)
    return summary


def measured_change(before: ShownGraph, after: ShownGraph) -> str:
    """How two plans' runs compare, if both ran alike. Machines drift, so times compare only within one run."""
    old, new = before.row, after.row
    if not (old and new and before.timings and after.timings):
        return ""
    if old.grouping == new.grouping or how_it_ran(old) != how_it_ran(new):
        return ""
    doubt = " (unreliable)" if _is_unreliable(before.timings) or _is_unreliable(after.timings) else ""
    if old.baseline == new.baseline:
        return f"measured time {tables.duration(old.wall.median)} → {tables.duration(new.wall.median)}{doubt}"
    speedups = tables.times(before.timings.speedup(old)), tables.times(after.timings.speedup(new))
    return f"measured speed-up {speedups[0]} → {speedups[1]}{doubt}"


def _is_unreliable(timings: Timings) -> bool:
    return any(note.startswith("UNRELIABLE") for note in timings.notes)


def legend_of(shown: ShownGraph) -> list[tuple[str, str, str]]:
    """Each entry's style, glyph and words."""
    names, box = (INDUCTOR_NAMES, "kernel") if shown.partitioning.inductor else (SUPPORT_NAMES, "partition")
    entries = [(support, GLYPHS[support], name) for support, name in names.items()]
    entries += [("view", "", "view"), ("partition", "", box), ("cut", "", "cut, with its bytes")]
    if any(map(shown.fell_back, shown.measured)):
        entries.append(("fallback", "⚠", "fell back to eager"))
    return entries
