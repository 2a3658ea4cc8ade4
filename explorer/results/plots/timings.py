"""Timings as matplotlib figures. None of them touches pyplot's state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from explorer.results import tables
from explorer.results.plots.style import Sheet, notice, shortened, time_axis, wrapped
from explorer.results.plots.sweep import plot_sweep
from explorer.results.plots.timeline import plot_timeline
from explorer.results.tables import duration, times
from explorer.results.timings import PartitionTiming, Row, Timings
from explorer.wording import counted

__all__ = ["plot_partitions", "plot_ranking", "plot_sweep", "plot_timeline", "plot_timings"]

MAX_PARTITIONS = 15
_CAPTIONS = {"wall": "Wall time per call", "kernel": "Kernel time, cold L2"}
_WHISKERS = "Bars are medians and whiskers are quartiles; × is the speed-up over eager."
_OTHER_EAGER = 'A row from another run is compared with the eager of that run, whose time follows "vs".'


def plot_timings(timings: Timings, *, dark: bool = False) -> Figure:
    """Eager beside each setting, by wall time and, on a GPU, by kernel time."""
    return _bars(timings, timings.subject, timings.rows, [row.label for row in timings.rows], _WHISKERS, dark)


def plot_ranking(timings: Timings, *, dark: bool = False) -> Figure:
    """The same, fastest first."""
    ranked = timings.ranking()
    shared = Counter(place for place, _ in ranked)
    labels = [f"{'=' * (shared[place] > 1)}{place}. {row.label}" if place else row.label for place, row in ranked]
    method = f"{_WHISKERS} Ranked by wall time; = marks a tie within the noise."
    return _bars(timings, f"Ranking: {timings.subject}", [row for _, row in ranked], labels, method, dark)


def _bars(timings: Timings, title: str, rows: Sequence[Row], labels: list[str], method: str, dark: bool) -> Figure:
    clocks = ["wall", "kernel"] if any(row.kernel for row in rows) else ["wall"]
    notes = [*tables.warnings_for(rows)[:4], *timings.notes, method]
    has_other_eager = any(map(timings._has_other_eager, rows))
    notes += [_OTHER_EAGER] * has_other_eager
    sheet = Sheet(title, timings.origin, 0.75 + 0.48 * len(rows), notes, dark=dark)
    theme, panels = sheet.theme, sheet.panels(1, len(clocks), sharey=True)
    for axes, clock in zip(panels, clocks, strict=True):
        timed = [(at, row, time) for at, row in enumerate(rows) if (time := row.time(clock))]
        floor = timings.floor_seconds if clock == "kernel" else None
        for at, row, time in timed:
            marked = {"hatch": "///", "edgecolor": theme.paper, "linewidth": 0} if tables.marks(row) else {}
            axes.barh(at, time.median, 0.62, color=theme.alert if row.is_wrong else theme.kinds[row.kind], **marked)  # type: ignore[arg-type]
            axes.plot([time.low, time.high], [at, at], color=theme.ink, linewidth=1, marker="|", markersize=5)
            speedup = "" if row.kind == "eager" else times(timings.speedup(row, clock))
            if timings._has_other_eager(row) and (own := timings._baseline_of(row).time(clock)):
                speedup += f" vs {duration(own.median)}"
            small = _kernel_remark(timings, row) if clock == "kernel" else _wall_remark(timings, row)
            colour = theme.alert if clock == "wall" and tables.marks(row) else theme.muted
            _label(sheet, axes, max(time.high, floor or 0), at, f"{duration(time.median)}   {speedup}", small, colour)
        if floor:
            axes.axvline(floor, color=theme.ink, linestyle=":", linewidth=1.2, label=f"memory floor {duration(floor)}")
            sheet.legend(axes, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0.1, handlelength=1.4)
        room = (1.42 if len(clocks) > 1 else 1.3) + 0.15 * len(clocks) * has_other_eager  # for the labels
        time_axis(axes, max(floor or 0, *(time.high for _, _, time in timed)) * room)
        sheet.categories(axes, map(wrapped, labels))
        sheet.caption(axes, _CAPTIONS[clock])
    return sheet.finished()


def _wall_remark(timings: Timings, row: Row) -> str:
    if tables.marks(row):
        return "WRONG RESULT" if row.is_wrong else f"FALLBACK in {len(row.fallbacks)} of {len(row.partitions)}"
    if row.agreement is None:
        return ""
    error = "values not compared" if row.error is None else f"error {row.agreement}"
    return ", ".join(filter(None, [error, "" if row.kernel else _prediction(timings, row)]))


def _kernel_remark(timings: Timings, row: Row) -> str:
    return ", ".join(filter(None, [counted(row.kernel_count or 0, "kernel"), _prediction(timings, row)]))


def _prediction(timings: Timings, row: Row) -> str:
    factor = timings.predicted_speedup(row) if row.kind == "fused" and tables.fits_prediction(row) else None
    return f"predicted {times(factor)}" if factor else ""


def _label(sheet: Sheet, axes: Axes, x: float, y: float, figure: str, remark: str, colour: str) -> None:
    """Two lines at the end of a bar."""
    lines = [(figure, 5.5 if remark else 0, 9, sheet.theme.ink), (remark, -6, 7.5, colour)]
    for text, up, size, ink in lines:
        axes.annotate(text, (x, y), (5, up), textcoords="offset points", va="center", size=size, color=ink)


def plot_partitions(timings: Timings, row: Row | None = None, *, dark: bool = False) -> Figure:
    """The partitions of `row`, by default the fused one, each against the same ops in eager."""
    row = row or timings.fused
    title, origin = f"Partitions: {timings.subject}", f"{row.label} · {timings.origin}"
    timed = sorted((p for p in row.partitions if p.seconds is not None), key=lambda p: -(p.seconds or 0))
    if not timed:
        return notice(
            title, origin, "No partition was timed." if row.partitions else "This plan has no partitions.", dark=dark
        )
    shown, rest = timed[:MAX_PARTITIONS], timed[MAX_PARTITIONS:]
    notes = [*tables.warnings_for([row]), *timings.notes]
    if rest:
        ours, eager = sum(p.seconds or 0 for p in rest), sum(p.eager_seconds or 0 for p in rest)
        notes.append(f"Not drawn: {len(rest)} more, {duration(ours)} in all against {duration(eager)} in eager.")
    sheet = Sheet(title, origin, 0.75 + 0.52 * len(shown), notes, dark=dark)
    theme, (axes,) = sheet.theme, sheet.panels()
    places = range(len(shown))
    axes.barh(
        [at - 0.19 for at in places],
        [p.eager_seconds or 0 for p in shown],
        0.36,
        color=theme.kinds["eager"],
        label="the same ops in eager",
    )
    bars = axes.barh(
        [at + 0.19 for at in places],
        [p.seconds or 0 for p in shown],
        0.36,
        color=theme.kinds["fused"],
        label="partition",
    )
    sheet.legend(axes, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0.1, ncols=2)
    for at, (partition, bar) in enumerate(zip(shown, bars, strict=True)):
        if partition.status != "fused":
            bar.set(hatch="///", edgecolor=theme.paper, linewidth=0)
        count = partition.eager_kernel_count
        lines = [
            (-0.19, partition.eager_seconds, "" if count is None else counted(count, "kernel"), theme.muted),
            (
                0.19,
                partition.seconds,
                _partition_remark(partition),
                theme.alert if partition.status == "fallback" else theme.ink,
            ),
        ]
        for offset, seconds, remark, colour in lines:
            text = f"{duration(seconds)}   {remark}"
            axes.annotate(
                text, (seconds or 0, at + offset), (4, 0), textcoords="offset points", va="center", size=8, color=colour
            )
    time_axis(axes, max(max(1.3 * (p.eager_seconds or 0), 2 * (p.seconds or 0)) for p in shown))
    sheet.categories(axes, (f"{p.name}\n{shortened(tables.op_list(p.ops), 36)}" for p in shown))
    sheet.caption(axes, "Kernel time in place" if timings.hardware.device == "cuda" else "Wall time in place")
    return sheet.finished()


def _partition_remark(partition: PartitionTiming) -> str:
    if partition.status != "fused":
        return "FALLBACK: ran eagerly" if partition.status == "fallback" else "left eager"
    share = f"{partition.bandwidth_share:.0%} of bandwidth" if partition.bandwidth_share else ""
    return " · ".join(filter(None, [times(partition.speedup), shortened(tables.kernel_list(partition), 30), share]))
