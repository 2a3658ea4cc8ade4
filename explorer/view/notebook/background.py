"""Slow work on a thread of its own, in the form of a job, so that the widget shows its progress and can cancel it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from explorer.measure.jobs import Cancelled
from explorer.progress import Progress


class Background:
    """Calls `work(progress)`. Once cancelled, it stops at the work's next report."""

    def __init__(self, work: Callable[[Progress], Any], progress: Progress) -> None:
        self._work, self._progress = work, progress
        self._future: Future[Any] = Future()
        self._cancelled = threading.Event()
        self.warnings: list[str] = []

    def start(self) -> None:
        threading.Thread(target=self._execute, name="explorer-background", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def add_done_callback(self, callback: Callable[[Background], object]) -> None:
        self._future.add_done_callback(lambda _future: callback(self))

    def outcome(self) -> Any:
        return self._future.result()

    def _execute(self) -> None:
        try:
            result = self._work(self._report)
        except BaseException as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(result)

    def _report(self, done: int, total: int, text: str) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        self._progress(done, total, text)
