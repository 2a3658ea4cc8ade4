"""A box whose models last only as long as a cell can show it.

ipywidgets keeps every model open for good, and a browser loads them all when it opens the notebook.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from explorer.view.notebook.kernel import current_request

_OPEN: set[CellBox] = set()


class CellBox(widgets.VBox):
    """Closes its models once each cell that made or showed it is run again or deleted.

    A variable may still hold it. It then works from Python as before, and opens new models when it is shown.
    """

    has_view = False

    def __init__(self, children: list[widgets.Widget]) -> None:
        self._cells: set[str] = set()
        self._is_released = False
        super().__init__(children)
        _watch_cells()

    @property
    def model_id(self) -> str:
        """Whatever shows a widget asks for this, be it `display` or a box of the user's."""
        if self._is_released:
            self._is_released = False
            for widget in _tree(self):
                vars(widget).pop("_repr_mimebundle_", None)
                widget.open()
        model_id: str = super().model_id
        if cell := current_request().get("cellId"):
            self._cells.add(cell)
            _OPEN.add(self)
        return model_id

    def leave_cells(self, run_again: str | None, deleted: Iterable[str]) -> None:
        """Forget these cells, and if no other is left, close its models until it is shown again."""
        self._cells -= {run_again}
        if not self.has_view:  # a cell that was cut and pasted counts as deleted too
            self._cells -= set(deleted)
        if not self._cells:
            self.close()
            del self._repr_mimebundle_  # `close` hid it
            self._is_released = True

    def __del__(self) -> None:
        """Closes nothing. ipywidgets holds an open box until Python exits, and by then IPython cannot be asked."""

    def close(self) -> None:
        if getattr(self, "comm", None):
            for widget in reversed(list(_tree(self))):
                widgets.Widget.close(widget)
            self._cells.clear()
            self.has_view = False
            _OPEN.discard(self)


def _tree(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    """A widget, after all that its state refers to: its children, layout and style."""
    for key in widget.keys:
        value = getattr(widget, key)
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, widgets.Widget):
                yield from _tree(part)
    yield widget


@cache
def _watch_cells() -> None:
    if shell := get_ipython():
        shell.events.register("pre_run_cell", _release_replaced)


def _release_replaced(_info: Any) -> None:
    request = current_request()
    for box in list(_OPEN):
        box.leave_cells(request.get("cellId"), request.get("deletedCells", ()))
