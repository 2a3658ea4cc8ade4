"""Inductor's plan as a job, so that the widget shows its progress and can cancel it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

from explorer.measure.jobs import Cancelled
from explorer.partition.captured import Captured
from explorer.partition.grouping import Grouping
from explorer.partition.inductor_options import Options
from explorer.progress import Progress


class Scheduling:
    def __init__(self, captured: Captured, options: Options, progress: Progress) -> None:
        self._captured, self._options, self._progress = captured, options, progress
        self._future: Future[Grouping] = Future()
        self._cancelled = threading.Event()
        self.warnings: list[str] = []

    def start(self) -> None:
        threading.Thread(target=self._execute, name="explorer-inductor", daemon=True).start()

    def cancel(self) -> None:
        """It stops at the end of the stage that it is in."""
        self._cancelled.set()

    def add_done_callback(self, callback: Callable[[Scheduling], object]) -> None:
        self._future.add_done_callback(lambda _future: callback(self))

    def outcome(self) -> Grouping:
        return self._future.result()

    def _execute(self) -> None:
        try:
            self._report(0, 1, "Loading Inductor")
            grouping = self._captured.inductor.grouping(self._options, self._report)
        except Exception as error:
            self._future.set_exception(Cancelled() if self._cancelled.is_set() else error)
        else:
            self._future.set_result(grouping)

    def _report(self, done: int, total: int, text: str) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        self._progress(done, total, text)
