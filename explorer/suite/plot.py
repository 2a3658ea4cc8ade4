"""The suite's report as one figure."""

from __future__ import annotations

import itertools
import statistics

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from explorer.results.plots.style import Sheet, notice
from explorer.results.tables import times
from explorer.results.values import ratio
from explorer.suite.report import Entry, Report, origins

_TITLE = "Speed-up over eager on the gallery"
_NAMES = {"fused": "explorer", "torch.compile": "torch.compile"}


def plot_suite(report: Report, *, dark: bool = False) -> Figure:
    sections = report.sections()
    if not sections:
        return notice(_TITLE, "", "The report has no rows.", dark=dark)
    columns = min(2, len(sections))
    lines = [sections[first : first + columns] for first in range(0, len(sections), columns)]
    heights = [1.0 + 0.3 * max(map(len, line)) for line in lines]
    where = "; ".join(origins(entry for entry in report.entries if entry.part != "fallback"))
    notes = ["Longer is faster. The dashed line is eager. Means are geometric."]
    sheet = Sheet(_TITLE, where, sum(heights), notes, dark=dark)
    panels = sheet.panels(len(lines), columns, height_ratios=[height - 0.8 for height in heights])
    for axes, section in zip(panels, sections, strict=False):
        _section(sheet, axes, section)
    for axes in panels[len(sections) :]:
        axes.set_visible(False)
    return sheet.finished()


def _section(sheet: Sheet, axes: Axes, section: list[Entry]) -> None:
    theme = sheet.theme
    speedups: dict[str, dict[int, float]] = {}
    for kind, (at, entry) in itertools.product(_NAMES, enumerate(section)):
        if speedup := ratio(entry.seconds("eager"), entry.seconds(kind)):
            speedups.setdefault(kind, {})[at] = speedup
    height = 0.8 / max(1, len(speedups))
    for index, (kind, found) in enumerate(speedups.items()):
        label = f"{_NAMES[kind]} {times(statistics.geometric_mean(found.values()))}"
        places = [at - 0.4 + height * (index + 0.5) for at in found]
        axes.barh(places, list(found.values()), height, color=theme.kinds[kind], label=label)
        for place, (at, speedup) in zip(places, found.items(), strict=True):
            _label(sheet, axes, speedup, place, section[at].fault if kind == "fused" else None)
    for at, entry in enumerate(section):
        if entry.fault and at not in speedups.get("fused", ()):
            _label(sheet, axes, 0, at, entry.fault)
    axes.axvline(1, color=theme.muted, linestyle="--", linewidth=0.9)
    axes.set_xlim(0, 1.25 * max([1, *(speedup for found in speedups.values() for speedup in found.values())]))
    sheet.categories(axes, (entry.title for entry in section))
    axes.tick_params(labelsize=8)
    first = next((entry for entry in section if entry.timings), section[0])
    sheet.caption(axes, f"{first.work}\n{first.dtype}, {first.size}, {first.clock} time")
    if speedups:
        sheet.legend(
            axes, loc="upper center", bbox_to_anchor=(0.4, 0), borderaxespad=2, ncols=2, handlelength=1, columnspacing=1
        )


def _label(sheet: Sheet, axes: Axes, speedup: float, place: float, fault: str | None) -> None:
    box = {"facecolor": sheet.theme.paper, "edgecolor": "none", "pad": 0}  # hides the dashed line
    text, ink = (fault, sheet.theme.alert) if fault else (times(speedup), sheet.theme.ink)
    sheet.label(axes, text, (speedup, place), (3, 0), va="center_baseline", size=7, color=ink, bbox=box)
