"""A size sweep on log axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, NullLocator

from explorer.results.plots.style import MARKERS, Sheet, time_ticks, wrapped
from explorer.results.tables import duration, times
from explorer.results.values import KINDS, Measurement, Regimes

_TICKS = 10


def plot_sweep(
    by_size: Mapping[int, Measurement], regimes: Regimes | None, words: Sequence[str], notes: Sequence[str], dark: bool
) -> Figure:
    """`words` are the subject, the origin, and what the size is the size of."""
    (title, origin, axis), every_size = words, list(by_size)
    on_gpu = by_size[every_size[0]].hardware.device == "cuda"
    sheet = Sheet(f"Size sweep: {title}", origin, 4.9, [*notes[:4], _summary(regimes)], dark=dark)
    theme, (time, gain) = sheet.theme, sheet.panels(2, sharex=True, height_ratios=[3, 1.15])
    for kind in KINDS:
        series = {size: row for size, timings in by_size.items() for row in timings.rows if row.kind == kind}
        if not series:
            continue
        sizes, rows, colour = list(series), list(series.values()), theme.kinds[kind]
        style: dict[str, Any] = {"color": colour, "marker": MARKERS[kind], "markersize": 5}
        time.plot(sizes, [row.wall.median for row in rows], label=wrapped(rows[0].name), **style)
        time.fill_between(
            sizes, [row.wall.low for row in rows], [row.wall.high for row in rows], color=colour, alpha=0.2, linewidth=0
        )
        if kernel := {size: row.kernel.median for size, row in series.items() if row.kernel and row.kernel.median}:
            time.plot(list(kernel), list(kernel.values()), color=colour, linestyle="--", linewidth=1)
        if wrong := {size: row.wall.median for size, row in series.items() if row.is_wrong}:
            time.plot(list(wrong), list(wrong.values()), "X", color=theme.alert, markersize=11, label="WRONG RESULT")
        if kind != "eager":
            speedups = {size: by_size[size].speedup(row) or 0 for size, row in series.items()}
            gain.plot(sizes, list(speedups.values()), **style)
            for size, speedup in speedups.items() if kind == "fused" and len(sizes) <= _TICKS else ():
                sheet.label(gain, times(speedup), (size, speedup), (0, 5), ha="center")
    time.fill_between([], [], color=theme.muted, alpha=0.2, linewidth=0, label="bands: the middle half of the samples")
    time.set(xscale="log", yscale="log", ylabel="wall time per call (log scale)")
    time.margins(y=0.12)
    if on_gpu:
        time.set_ylim(*time.get_ylim())  # the floor of the smallest sizes is far below anything measured
        floors = [timings.floor_seconds or float("nan") for timings in by_size.values()]
        time.plot([], [], color=theme.muted, linestyle="--", linewidth=1, label="their kernels alone, cold L2")
        time.plot(every_size, floors, color=theme.ink, linestyle=":", linewidth=1.2, label="memory floor")
    if regimes and every_size[0] < regimes.crossing < every_size[-1]:
        large = "bandwidth-bound" if on_gpu else "bound by memory and arithmetic"
        for text, side, shift in (("← launch-bound", "right", -5), (f"{large} →", "left", 5)):
            sheet.label(time, text, (regimes.crossing, 1), (shift, 3), xycoords=("data", "axes fraction"), ha=side)
        for axes in (time, gain):
            axes.axvline(regimes.crossing, color=theme.muted, linewidth=0.8)
    low, high = time.get_ylim()
    time.yaxis.set(major_formatter=time_ticks(), minor_formatter=time_ticks() if high < 10 * low else NullFormatter())
    ticks = every_size[:: -(-len(every_size) // _TICKS)]
    gain.set_xticks(ticks, [f"{size:,}" for size in ticks])
    gain.xaxis.set_minor_locator(NullLocator())
    gain.axhline(1, color=theme.kinds["eager"], linewidth=1)
    gain.set(xlabel=f"{axis} (log scale)", ylabel="speed-up\nover eager", ylim=(0, gain.get_ylim()[1] * 1.25))
    for axes in (time, gain):
        axes.grid(color=theme.rule)
    sheet.legend(time, loc="upper left")
    return sheet.finished()


def _summary(regimes: Regimes | None) -> str:
    if regimes is None:
        return "These sizes do not show both regimes: flat while launch-bound, then growing with the size."
    return (
        f"A fused call costs {duration(regimes.launch_seconds)} however small it is. "
        f"The work itself takes that long at a size of about {regimes.crossing:,.0f}, where the regimes cross."
    )
