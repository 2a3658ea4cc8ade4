"""A line that says what a long run is doing, in a notebook or a terminal, and is gone afterwards."""

from __future__ import annotations

import sys
import time
from typing import Any

QUIET_SECONDS = 3
_INTERVAL_SECONDS = 0.25
_WIDTH = 78


class StatusLine:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS
        self._is_shown = False
        self._display: Any = None

    def __call__(self, done: int, total: int, text: str) -> None:
        now = time.monotonic()
        if now >= self._due:
            self._due, self._is_shown = now + _INTERVAL_SECONDS, True
            count = f" [{done}/{total}]" if total > 1 else ""
            self._show(f"{now - self._start:.0f} s{count} {text}"[:_WIDTH])

    def close(self) -> None:
        if self._is_shown:
            self._show("")

    def _show(self, line: str) -> None:
        if hasattr(sys.stderr, "parent_header"):  # a Jupyter kernel's stream
            from IPython.display import display

            if self._display:
                self._display.update({"text/plain": line}, raw=True)
            else:
                self._display = display({"text/plain": line}, raw=True, display_id=True)
        elif sys.stderr.isatty():
            print(f"\r{line:{_WIDTH}}\r", end="", file=sys.stderr, flush=True)
