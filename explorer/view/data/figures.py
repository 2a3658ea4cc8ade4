"""The plots and tables that a measurement gives the widget and a saved page."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from explorer.results.timings import Timings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOTS_PER_INCH, PIXELS_PER_INCH = 160, 96


class Result(NamedTuple):
    plot: Callable[..., Figure]  # takes dark=
    table: Callable[[], str] = str


def results_of(timings: Timings) -> dict[str, Result]:
    if timings.is_ranking:
        return {"Ranking": Result(timings.plot, timings._repr_html_)}
    return {
        "Timings": Result(timings.plot, timings._repr_html_),
        "Per partition": Result(
            lambda dark: timings.plot("partitions", dark=dark), lambda: timings.partition_table()._repr_html_()
        ),
        "Kernel timeline": Result(lambda dark: timings.plot("timeline", dark=dark)),
    }


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH)
    return buffer.getvalue()
