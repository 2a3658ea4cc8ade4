"""What the plots share: colours, titles and time axes."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator

from explorer.results.tables import duration

WIDTH = 9.5  # inches
_MARGIN = 0.12
_LINE = 0.19
_CHARACTERS = 135  # of small type in one line
_NAME_WIDTH, _NAME_LINE = 34, 0.15  # characters across a row's name, and inches down one of its lines


@dataclass(frozen=True)
class Theme:
    """The colours are from the Okabe-Ito set, which colour-blind readers can tell apart."""

    paper: str
    ink: str
    muted: str
    rule: str
    alert: str
    kinds: dict[str, str]


LIGHT = Theme(
    "#ffffff",
    "#1c2128",
    "#555e69",
    "#e2e5e9",
    "#c24e00",
    {"eager": "#9aa1aa", "fused": "#0072b2", "torch.compile": "#e69f00"},
)
DARK = Theme(
    "#15181c",
    "#e8ebef",
    "#b4bcc6",
    "#30363d",
    "#ff9552",
    {"eager": "#7d8691", "fused": "#56b4e9", "torch.compile": "#e69f00"},
)
MARKERS = {"eager": "s", "fused": "o", "torch.compile": "^"}


class Picture(Figure):
    """Shows itself in a notebook, even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


class Sheet:
    """A figure with a title above its panels and notes below. `height` is that of the panels, in inches."""

    def __init__(self, title: str, origin: str, height: float, notes: Sequence[str] = (), *, dark: bool) -> None:
        self.theme = theme = DARK if dark else LIGHT
        lines = [
            (line, theme.alert if note.startswith(("WRONG", "FALLBACK", "UNRELIABLE")) else theme.muted)
            for note in notes
            for line in textwrap.wrap(note, _CHARACTERS, max_lines=2)
        ]
        origins = textwrap.wrap(origin, _CHARACTERS)
        top, bottom = 2 * _MARGIN + _LINE * (1.3 + len(origins)), _MARGIN + _LINE * len(lines)
        total = top + height + bottom
        self.figure = Picture((WIDTH, total), dpi=110, facecolor=theme.paper)
        FigureCanvasAgg(self.figure)
        self.figure.set_layout_engine("constrained", rect=(0.005, bottom / total, 0.985, height / total))

        def write(text: str, inches_down: float, **style: Any) -> None:
            self.figure.text(_MARGIN / WIDTH, 1 - inches_down / total, text, va="top", **style)

        write(shortened(title, 96), _MARGIN, size=11, weight="bold", color=theme.ink)
        for index, line in enumerate(origins):
            write(line, _MARGIN + _LINE * (1.3 + index), size=9, color=theme.muted)
        for index, (line, colour) in enumerate(lines):
            write(line, top + height + _LINE * (index + 0.2), size=8.5, color=colour)

    def panels(self, rows: int = 1, columns: int = 1, **settings: Any) -> list[Axes]:
        panels: list[Axes] = list(self.figure.subplots(rows, columns, squeeze=False, **settings).flat)
        for axes in panels:
            axes.set_facecolor(self.theme.paper)
            axes.set_axisbelow(True)
            axes.spines[["top", "right"]].set_visible(False)
            axes.spines[["left", "bottom"]].set_color(self.theme.muted)
            axes.tick_params(which="both", color=self.theme.muted, labelcolor=self.theme.ink, labelsize=9)
            for label in (axes.xaxis.label, axes.yaxis.label):
                label.set(color=self.theme.muted, size=9)
        return panels

    def caption(self, axes: Axes, text: str) -> None:
        axes.set_title(text, loc="left", size=9.5, color=self.theme.ink)

    def categories(self, axes: Axes, names: Iterable[str]) -> None:
        """One line for each name, the first on top."""
        names = list(names)
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.45, -0.55)
        axes.tick_params(axis="y", length=0, pad=6)
        axes.grid(axis="x", color=self.theme.rule)

    def label(self, axes: Axes, text: str, at: Any, offset: tuple[float, float], **style: Any) -> None:
        """Text `offset` points from a place in the data."""
        style = {"size": 8, "color": self.theme.ink, **style}
        axes.annotate(text, at, offset, textcoords="offset points", **style)

    def legend(self, axes: Axes, **settings: Any) -> None:
        axes.legend(frameon=False, labelcolor=self.theme.ink, fontsize=8.5, **settings)

    def finished(self) -> Figure:
        for text in self.figure.findobj(Text):
            text.set(parse_math=False, usetex=False)  # a dollar sign in a name is a dollar sign
        return self.figure


def notice(title: str, origin: str, message: str, *, dark: bool) -> Figure:
    """In place of a plot that has nothing to show."""
    sheet = Sheet(title, origin, 0.7, dark=dark)
    sheet.figure.text(0.5, 0.3, message, ha="center", va="center", size=10, color=sheet.theme.muted)
    return sheet.finished()


def time_ticks() -> FuncFormatter:
    return FuncFormatter(lambda seconds, _: duration(seconds) if seconds else "0")


def time_axis(axes: Axes, limit: float) -> None:
    axes.set_xlim(0, limit or 1e-6)
    axes.xaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter=time_ticks())


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def wrapped(name: str) -> str:
    """A row's name in full, since any word may be what tells it from the next. Its setting starts a new line."""
    width = _NAME_WIDTH if len(name) <= 4 * _NAME_WIDTH else 2 * _NAME_WIDTH
    return "\n".join(textwrap.fill(part, width) for part in name.replace(": ", ":\n", 1).splitlines())


def row_height(names: Iterable[str], least: float) -> float:
    """The inches that each row takes, so that no two wrapped names touch."""
    return max(least, *(_NAME_LINE * (name.count("\n") + 1.5) for name in names))
