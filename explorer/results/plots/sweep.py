"""A size sweep on log axes."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, NullLocator

from explorer.results.plots.style import MARKERS, Sheet, shortened, time_ticks
from explorer.results.sweep import Regimes, Sweep
from explorer.results.tables import duration, times
from explorer.results.timings import KINDS

_TICKS = 10


def plot_sweep(sweep: Sweep, *, dark: bool = False) -> Figure:
    regimes, on_gpu = sweep.regimes(), sweep.hardware.device == "cuda"
    notes = [*sweep.notes[:4], _summary(regimes)]
    sheet = Sheet(f"Size sweep: {sweep.subject}", sweep.origin, 4.9, notes, dark=dark)
    theme, (time, gain) = sheet.theme, sheet.panels(2, sharex=True, height_ratios=[3, 1.15])
    for kind in KINDS:
        series, colour = sweep.series(kind), theme.kinds[kind]
        if not series:
            continue
        sizes, rows = list(series), list(series.values())
        style = {"color": colour, "marker": MARKERS[kind], "markersize": 5}
        time.plot(sizes, [row.wall.median for row in rows], label=shortened(rows[0].label, 44), **style)  # type: ignore[arg-type]
        time.fill_between(
            sizes, [row.wall.low for row in rows], [row.wall.high for row in rows], color=colour, alpha=0.2, linewidth=0
        )
        if kernel := {size: row.kernel.median for size, row in series.items() if row.kernel and row.kernel.median}:
            time.plot(list(kernel), list(kernel.values()), color=colour, linestyle="--", linewidth=1)
        if wrong := {size: row.wall.median for size, row in series.items() if row.is_wrong}:
            time.plot(list(wrong), list(wrong.values()), "X", color=theme.alert, markersize=11, label="WRONG RESULT")
        if kind != "eager":
            eager = sweep.series("eager")
            speedups = {size: eager[size].wall.median / row.wall.median for size, row in series.items()}
            gain.plot(sizes, list(speedups.values()), **style)  # type: ignore[arg-type]
            for size, speedup in speedups.items() if kind == "fused" and len(sizes) <= _TICKS else ():
                gain.annotate(
                    times(speedup),
                    (size, speedup),
                    (0, 5),
                    textcoords="offset points",
                    ha="center",
                    size=8,
                    color=theme.ink,
                )
    time.set(xscale="log", yscale="log", ylabel="wall time per call")
    time.margins(y=0.12)
    if on_gpu:
        time.set_ylim(*time.get_ylim())  # the floor of the smallest sizes is far below anything measured
        floors = [point.timings.floor_seconds or float("nan") for point in sweep.points]
        time.plot([], [], color=theme.muted, linestyle="--", linewidth=1, label="their kernels alone, cold L2")
        time.plot(sweep.sizes, floors, color=theme.ink, linestyle=":", linewidth=1.2, label="memory floor")
    if regimes and sweep.sizes[0] < regimes.crossing < sweep.sizes[-1]:
        _mark_regimes(sheet, time, regimes, "bandwidth-bound" if on_gpu else "bound by memory and arithmetic")
        gain.axvline(regimes.crossing, color=theme.muted, linewidth=0.8)
    low, high = time.get_ylim()
    time.yaxis.set(major_formatter=time_ticks(), minor_formatter=time_ticks() if high < 10 * low else NullFormatter())
    ticks = sweep.sizes[:: -(-len(sweep.sizes) // _TICKS)]
    gain.set_xticks(ticks, [f"{size:,}" for size in ticks])
    gain.xaxis.set_minor_locator(NullLocator())
    gain.axhline(1, color=theme.kinds["eager"], linewidth=1)
    gain.set(xlabel="size", ylabel="speed-up", ylim=(0, gain.get_ylim()[1] * 1.25))
    for axes in (time, gain):
        axes.grid(color=theme.rule)
    sheet.legend(time, loc="upper left")
    return sheet.finished()


def _mark_regimes(sheet: Sheet, axes: Axes, regimes: Regimes, large: str) -> None:
    axes.axvline(regimes.crossing, color=sheet.theme.muted, linewidth=0.8)
    for text, side, shift in (("← launch-bound", "right", -5), (f"{large} →", "left", 5)):
        axes.annotate(
            text,
            (regimes.crossing, 1),
            (shift, 3),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha=side,
            size=9,
            color=sheet.theme.ink,
        )


def _summary(regimes: Regimes | None) -> str:
    if regimes is None:
        return "These sizes do not show both regimes: flat while launch-bound, then growing with the size."
    return (
        f"A fused call costs {duration(regimes.launch_seconds)} however small it is. "
        f"The work itself takes that long at a size of about {regimes.crossing:,.0f}, where the regimes cross."
    )
