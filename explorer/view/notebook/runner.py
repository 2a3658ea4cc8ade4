"""Runs one measurement at a time, and shows its progress, warnings and errors."""

from __future__ import annotations

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from explorer.errors import ExplorerError
from explorer.measure.jobs import Cancelled, Job
from explorer.view.notebook.canvas import message_of
from explorer.view.notebook.controls import styled

MakeJob = Callable[..., Job[Any]]  # takes progress=


class Runner:
    def __init__(self) -> None:
        self._job: Job[Any] | None = None
        self._buttons: list[widgets.Button] = []
        self._bar = widgets.FloatProgress(max=1)
        self._text = widgets.HTML()
        self._cancel = widgets.Button(description="Cancel")
        self._cancel.on_click(lambda _button: self.cancel())
        self.progress = styled(widgets.HBox([self._bar, self._cancel, self._text]), "progress")
        self.message = styled(widgets.HTML(), "message")
        self._set_busy(None)
        self.say("")

    def button(
        self, description: str, make_job: MakeJob, on_result: Callable[[Any], None], **style: Any
    ) -> widgets.Button:
        button = widgets.Button(description=description, **style)
        button.on_click(lambda _button: self._start(make_job, on_result))
        self._buttons.append(button)
        return button

    def run(self, make_job: MakeJob, on_result: Callable[[Any], None]) -> None:
        """Wait for the job, and raise what it raises."""
        if self._job:
            raise ExplorerError("This widget is already running. Wait for it, or press Cancel.")
        try:
            job = make_job(progress=self._report)
            self._set_busy(job)
            on_result(job.run())
        except Exception as error:
            self.say(message_of(error))
            raise
        finally:
            self._set_busy(None)

    def cancel(self) -> None:
        if job := self._job:
            self._text.value = "Cancelling"
            job.cancel()

    def say(self, text: str, *, is_error: bool = True) -> None:
        self.message.value = escape(text)
        self.message.layout.display = None if text else "none"
        (self.message.add_class if is_error else self.message.remove_class)("fx-is-error")

    def _start(self, make_job: MakeJob, on_result: Callable[[Any], None]) -> None:
        if self._job:  # a second click can arrive before the button is disabled
            return
        try:
            job = make_job(progress=self._report)
        except Exception as error:
            self.say(message_of(error))
            return
        self._set_busy(job)
        job.add_done_callback(lambda job: self._finish(job, on_result))
        job.start()

    def _finish(self, job: Job[Any], on_result: Callable[[Any], None]) -> None:
        try:
            on_result(job.outcome())
            self.say("\n".join(job.warnings))
        except Cancelled:
            self.say("Cancelled.", is_error=False)
        except Exception as error:
            self.say(message_of(error))
        finally:
            self._set_busy(None)

    def _report(self, done: int, total: int, text: str) -> None:
        self._bar.value, self._text.value = done / max(total, 1), escape(text)

    def _set_busy(self, job: Job[Any] | None) -> None:
        if job:
            self.say("")
            self._report(0, 1, "Waiting for the worker")
        self._job = job
        self.progress.layout.display = None if job else "none"
        for button in self._buttons:
            button.disabled = job is not None
