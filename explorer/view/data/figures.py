"""The plots and tables that a measurement gives the widget and a saved page."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, NamedTuple

from explorer.results.sweep import Sweep
from explorer.results.timings import Timings
from explorer.view.graph.shown import ShownGraph

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOTS_PER_INCH, PIXELS_PER_INCH = 160, 96


class Result(NamedTuple):
    measured: Timings | Sweep
    kind: str | None = None  # of plot

    def plot(self, *, dark: bool) -> Figure:
        measured = self.measured
        return measured.plot(dark=dark) if isinstance(measured, Sweep) else measured.plot(self.kind, dark=dark)

    def table(self) -> str:
        if isinstance(self.measured, Sweep) or self.kind == "timeline":
            return ""
        return (self.measured.partition_table() if self.kind == "partitions" else self.measured)._repr_html_()


def results_of(timings: Timings, shown: ShownGraph) -> dict[str, Result]:
    """The plots of all settings that ran, and that of the partitions on screen."""
    results = {"Timings": Result(timings)}
    if shown.timings and shown.row and (shown.row.kind == "fused" or shown.row.partitions):
        results["Per partition"] = Result(shown.timings, "partitions")
    return results | {"Kernel timeline": Result(timings, "timeline")}


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH)
    return buffer.getvalue()
