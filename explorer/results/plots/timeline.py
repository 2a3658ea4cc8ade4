"""The kernels of one call along a time axis, eager above fused."""

from __future__ import annotations

from matplotlib.figure import Figure

from explorer.results import tables
from explorer.results.plots.style import Sheet, notice, row_height, time_axis, wrapped
from explorer.results.values import Measurement, TimedKernel
from explorer.wording import counted

_LETTERS_ACROSS = 115  # that fit the whole axis
_OUTLINED_KERNELS = 200  # beyond this, outlines would hide the kernels
_GAPS = "A gap is the GPU waiting for the next launch. The profiler makes gaps longer than they are without it."


def plot_timeline(timings: Measurement, *, dark: bool = False) -> Figure:
    title = f"Kernel timeline: {timings.subject}"
    rows = [row for row in timings.rows if row.kernel]
    if not rows:
        message = "A timeline shows GPU kernels. These are CPU timings, with none."
        if timings.hardware.device == "cuda":
            message = "Kernels were not recorded."
        return notice(title, timings.origin, message, dark=dark)
    names, notes = [wrapped(row.name) for row in rows], [*tables.warnings_for(rows)[:4], _GAPS]
    sheet = Sheet(title, timings.origin, 0.5 + row_height(names, 0.68) * len(rows), notes, dark=dark)
    theme, (axes,) = sheet.theme, sheet.panels()
    end = max((kernel.start + kernel.seconds for row in rows for kernel in row.timeline), default=0) or 1e-6
    for at, row in enumerate(rows):
        axes.broken_barh(
            [(kernel.start, kernel.seconds) for kernel in row.timeline],
            (at - 0.14, 0.52),
            facecolor=theme.alert if row.is_wrong else theme.kinds[row.kind],
            edgecolor=theme.paper,
            linewidth=0.8 if len(row.timeline) <= _OUTLINED_KERNELS else 0,
        )
        ink = "#ffffff" if not dark and (row.kind == "fused" or row.is_wrong) else "#000000"
        for kernel in row.timeline:
            if name := _fitting_name(kernel, end):
                axes.text(
                    kernel.start + kernel.seconds / 2, at + 0.12, name, ha="center", va="center", size=7.5, color=ink
                )
        busy = tables.duration(sum(kernel.seconds for kernel in row.timeline))
        summary = f"{counted(len(row.timeline), 'kernel')}, busy for {busy}"
        if len(row.timeline) <= 3:
            summary += f": {', '.join(kernel.name[:40] for kernel in row.timeline)}"
        sheet.label(axes, summary.removesuffix(": "), (0, at - 0.17), (3, 0), va="bottom", color=theme.muted)
    time_axis(axes, end * 1.01)
    sheet.categories(axes, names)
    return sheet.finished()


def _fitting_name(kernel: TimedKernel, end: float) -> str:
    name, room = kernel.scheduler or kernel.name, int(kernel.seconds / end * _LETTERS_ACROSS)
    return name if len(name) <= room else name[: room - 1] + "…" if room > 4 else ""
