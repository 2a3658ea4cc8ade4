"""Timings as matplotlib figures. None of them touches pyplot's state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from explorer.results import tables
from explorer.results.plots.style import Sheet, notice, row_height, shortened, time_axis, wrapped
from explorer.results.tables import duration, times
from explorer.results.values import Measurement, PartitionTiming, Row, baseline_of, has_other_eager, origin_of
from explorer.wording import counted

MAX_PARTITIONS = 15
_CAPTIONS = {"wall": "Wall time per call", "kernel": "Kernel time, cold L2"}
_PARTITION_BARS = {"eager": "the same ops in eager", "fused": "partition"}
_WHISKERS = "Bars are medians and whiskers are quartiles; × is the speed-up over eager."
_OTHER_EAGER = 'A row from another run is compared with the eager of that run, whose time follows "vs".'


def plot_timings(timings: Measurement, *, dark: bool = False) -> Figure:
    """Eager beside each setting, by wall time and, on a GPU, by kernel time."""
    return _bars(timings, timings.subject, timings.rows, [row.name for row in timings.rows], _WHISKERS, dark)


def plot_ranking(timings: Measurement, *, dark: bool = False) -> Figure:
    """The same, fastest first."""
    ranked = timings.ranking()
    shared = Counter(place for place, _ in ranked)
    names = []
    for place, row in ranked:
        tie = "=" if shared[place] > 1 else ""
        names.append(f"{tie}{place}. {row.name}" if place else row.name)
    method = f"{_WHISKERS} Ranked by wall time; = marks a tie within the noise."
    return _bars(timings, f"Ranking: {timings.subject}", [row for _, row in ranked], names, method, dark)


def _bars(timings: Measurement, title: str, rows: Sequence[Row], names: list[str], method: str, dark: bool) -> Figure:
    clocks = ["wall", "kernel"] if any(row.kernel for row in rows) else ["wall"]
    notes = [*tables.warnings_for(rows)[:4], *timings.notes, method]
    is_mixed = any(has_other_eager(timings, row) for row in rows)
    if is_mixed:
        notes.append(_OTHER_EAGER)
    names = list(map(wrapped, names))
    sheet = Sheet(title, timings.origin, 0.75 + row_height(names, 0.48) * len(rows), notes, dark=dark)
    theme, panels = sheet.theme, sheet.panels(1, len(clocks), sharey=True)
    for axes, clock in zip(panels, clocks, strict=True):
        timed = [(at, row, time) for at, row in enumerate(rows) if (time := row.time(clock))]
        floor = timings.floor_seconds if clock == "kernel" else None
        for at, row, time in timed:
            marked = {"hatch": "///", "edgecolor": theme.paper, "linewidth": 0} if tables.marks(row) else {}
            axes.barh(at, time.median, 0.62, color=theme.alert if row.is_wrong else theme.kinds[row.kind], **marked)  # type: ignore[arg-type]
            axes.plot([time.low, time.high], [at, at], color=theme.ink, linewidth=1, marker="|", markersize=5)
            speedup = "" if row.kind == "eager" else times(timings.speedup(row, clock))
            if has_other_eager(timings, row) and (own := baseline_of(timings, row).time(clock)):
                speedup += f" vs {duration(own.median)}"
            small = _kernel_remark(timings, row) if clock == "kernel" else _wall_remark(timings, row)
            colour = theme.alert if clock == "wall" and tables.marks(row) else theme.muted
            end = max(time.high, floor or 0), at
            sheet.label(axes, f"{duration(time.median)}   {speedup}", end, (5, 5.5 * bool(small)), va="center", size=9)
            sheet.label(axes, small, end, (5, -6), va="center", size=7.5, color=colour)
        if floor:
            axes.axvline(floor, color=theme.ink, linestyle=":", linewidth=1.2, label=f"memory floor {duration(floor)}")
            sheet.legend(axes, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0.1, handlelength=1.4)
        room = (1.42 if len(clocks) > 1 else 1.3) + 0.15 * len(clocks) * is_mixed  # for the labels
        time_axis(axes, max(floor or 0, *(time.high for _, _, time in timed)) * room)
        sheet.categories(axes, names)
        sheet.caption(axes, _CAPTIONS[clock])
    return sheet.finished()


def _wall_remark(timings: Measurement, row: Row) -> str:
    if tables.marks(row):
        return "WRONG RESULT" if row.is_wrong else f"FALLBACK in {len(row.fallbacks)} of {len(row.partitions)}"
    if row.agreement is None:
        return ""
    error = "values not compared" if row.error is None else f"error {row.agreement}"
    return ", ".join(filter(None, [error, "" if row.kernel else _prediction(timings, row)]))


def _kernel_remark(timings: Measurement, row: Row) -> str:
    return ", ".join(filter(None, [counted(row.kernel_count or 0, "kernel"), _prediction(timings, row)]))


def _prediction(timings: Measurement, row: Row) -> str:
    factor = timings.predicted_speedup(row) if row.kind == "fused" else None
    return f"predicted {times(factor)}" if factor else ""


def plot_partitions(timings: Measurement, row: Row | None = None, *, dark: bool = False) -> Figure:
    """The partitions of `row`, by default the fused one, each against the same ops in eager."""
    row = row or timings.fused
    title, origin = f"Partitions: {timings.subject}", f"{row.name} · {origin_of(timings, [row])}"
    timed = sorted((p for p in row.partitions if p.seconds is not None), key=lambda p: -(p.seconds or 0))
    if not timed:
        return notice(
            title, origin, "No partition was timed." if row.partitions else "This plan has no partitions.", dark=dark
        )
    shown, rest = timed[:MAX_PARTITIONS], timed[MAX_PARTITIONS:]
    notes = [*tables.warnings_for([row]), *timings.notes]
    if rest:
        in_all, in_eager = sum(p.seconds or 0 for p in rest), sum(p.eager_seconds or 0 for p in rest)
        against = f" against {duration(in_eager)} in eager" if in_eager else ""
        notes.append(f"Not drawn: {len(rest)} more, {duration(in_all)} in all{against}.")
    sheet = Sheet(title, origin, 0.75 + 0.52 * len(shown), notes, dark=dark)
    theme, (axes,) = sheet.theme, sheet.panels()
    for at, partition in enumerate(shown):
        count, eager, ours = partition.eager_kernel_count, partition.eager_seconds, partition.seconds
        lines = [
            ("eager", at - 0.19, eager, "" if count is None else counted(count, "kernel"), theme.muted),
            ("fused", at + 0.19, ours, _partition_remark(partition), theme.alert if partition.error else theme.ink),
        ]
        for kind, place, seconds, remark, ink in lines:
            hatch = "///" if kind == "fused" and partition.status != "fused" else None
            axes.barh(place, seconds or 0, 0.36, color=theme.kinds[kind], hatch=hatch, edgecolor=theme.paper, lw=0)
            sheet.label(axes, f"{duration(seconds)}   {remark}", (seconds or 0, place), (4, 0), va="center", color=ink)
    keys = [Patch(color=theme.kinds[kind], label=name) for kind, name in _PARTITION_BARS.items()]
    if all(p.eager_seconds is None for p in shown):  # Inductor's kernels are timed alone
        keys = keys[1:]
    sheet.legend(axes, handles=keys, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0.1, ncols=2)
    time_axis(axes, max(max(1.3 * (p.eager_seconds or 0), 2 * (p.seconds or 0)) for p in shown))
    sheet.categories(axes, (f"{p.name}\n{shortened(tables.op_list(p.ops), 36)}" for p in shown))
    sheet.caption(axes, "Kernel time in place" if timings.hardware.device == "cuda" else "Wall time in place")
    return sheet.finished()


def _partition_remark(partition: PartitionTiming) -> str:
    if partition.status != "fused":
        return "FALLBACK: ran eagerly" if partition.status == "fallback" else "left eager"
    share = f"{partition.bandwidth_share:.0%} of bandwidth" if partition.bandwidth_share else ""
    return " · ".join(filter(None, [times(partition.speedup), shortened(tables.kernel_list(partition), 30), share]))
