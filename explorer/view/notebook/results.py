"""The tabs under the canvas. Only the open one is plotted."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import NamedTuple

import ipywidgets as widgets

from explorer.view.data.figures import PIXELS_PER_INCH, Result, png_of
from explorer.view.notebook.controls import styled

PLACEHOLDERS = {
    "Timings": "Press Run to time these rules against eager. Each setting that you run is added to the plot.",
    "Per partition": "Press Run to time each partition of this setting against the same ops in eager.",
    "Kernel timeline": "Press Run on a GPU to see each kernel launch, with eager above fused.",
    "Size sweep": "Times these rules over a range of input sizes, from launch-bound to bandwidth-bound.",
    "Ranking": "Times every distinct plan that the three rules can give. Differences within the noise are ties.",
}


class Elsewhere(NamedTuple):
    """A result of other settings than those on screen: which they are, and how to go back to them."""

    settings: str
    go_back: Callable[[], None]


class Results:
    def __init__(self, extras: Mapping[str, Sequence[widgets.Widget]]) -> None:
        self._results: dict[str, Result] = {}
        self._drawn: dict[str, tuple[Result, bool]] = {}
        self._dark = False
        self._lock = threading.RLock()  # results arrive on the job's thread
        self._images = {name: widgets.Image(format="png", layout={"display": "none"}) for name in PLACEHOLDERS}
        self._texts = {name: styled(widgets.HTML(text), "result-text") for name, text in PLACEHOLDERS.items()}
        self._elsewhere: Mapping[str, Elsewhere] = {}
        self._ways_back = {name: self._way_back(name) for name in ("Size sweep", "Ranking")}
        pages = [widgets.VBox([*extras.get(name, ()), self._images[name], self._texts[name]]) for name in PLACEHOLDERS]
        for name, box in self._ways_back.items():
            pages[list(PLACEHOLDERS).index(name)].children += (box,)
        self.tabs = styled(widgets.Tab(pages), "results")
        for position, name in enumerate(PLACEHOLDERS):
            self.tabs.set_title(position, name)  # ipywidgets 7 has no titles=
        self.tabs.observe(lambda _change: self._draw(), "selected_index")

    def show(self, results: dict[str, Result], elsewhere: Mapping[str, Elsewhere]) -> None:
        """A tab that is left out goes back to its placeholder."""
        with self._lock:
            self._results, self._elsewhere = results, elsewhere
            for name, box in self._ways_back.items():
                box.layout.display = None if name in elsewhere else "none"
                if name in elsewhere:
                    settings = escape(elsewhere[name].settings)
                    box.children[0].value = f"The last {name.lower()} ran with other settings: <b>{settings}</b>."
            for name in [name for name, (drawn, _) in self._drawn.items() if drawn != results.get(name)]:
                del self._drawn[name]
                self._images[name].layout.display, self._texts[name].value = "none", PLACEHOLDERS[name]
            self._draw()

    def open(self, *names: str) -> None:
        """The first of these tabs, unless one of them is open."""
        if self._open not in names:
            self.tabs.selected_index = list(PLACEHOLDERS).index(names[0])

    def set_dark(self, dark: bool) -> None:
        self._dark = dark
        self._draw()

    def _way_back(self, name: str) -> widgets.HBox:
        def go_back(_button: widgets.Button) -> None:
            if elsewhere := self._elsewhere.get(name):
                elsewhere.go_back()

        button = widgets.Button(description="Go back to them")
        button.on_click(go_back)
        return widgets.HBox([widgets.HTML(), button], layout={"display": "none"})

    @property
    def _open(self) -> str:
        return list(PLACEHOLDERS)[self.tabs.selected_index or 0]

    def _draw(self) -> None:
        with self._lock:
            name, dark = self._open, self._dark
            result = self._results.get(name)
            if not result or self._drawn.get(name) == (result, dark):
                return
            figure, image = result.plot(dark=dark), self._images[name]
            image.value = png_of(figure)
            image.layout.width, image.layout.display = f"{figure.get_figwidth() * PIXELS_PER_INCH:.0f}px", None
            self._texts[name].value = result.table()
            self._drawn[name] = result, dark
