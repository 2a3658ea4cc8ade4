"""Runs one measurement at a time, and shows its progress, warnings and errors beside the button that started it."""

from __future__ import annotations

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from explorer.errors import ExplorerError
from explorer.measure.jobs import Cancelled, Job
from explorer.view.notebook.controls import in_words_of_controls, message_of, styled
from explorer.view.notebook.kernel import on_idle_interrupt

MakeJob = Callable[..., Any]  # takes progress=, and gives a `Job` or a `Scheduling`
OnResult = Callable[[Any], None]

IN_BACKGROUND: set[Runner] = set()  # of all widgets


class Runner:
    def __init__(self) -> None:
        self._job: Job[Any] | None = None
        self._buttons: list[widgets.Button] = []
        self._bar, self._text = widgets.FloatProgress(max=1), widgets.HTML()
        cancel = widgets.Button(description="Cancel")
        cancel.on_click(lambda _button: self.cancel())
        self._progress = styled(widgets.HBox([self._bar, cancel, self._text]), "progress")
        self.message = styled(widgets.HTML(), "message")
        self.status = self._place = widgets.VBox([self._progress, self.message])
        self._set_busy(None)
        self.say("")

    def button(self, text: str, make_job: MakeJob, on_result: OnResult, **style: Any) -> widgets.Button:
        """Its progress goes to `status`."""
        return self._button(text, make_job, on_result, self.status, **style)

    def button_with_status(self, text: str, make_job: MakeJob, on_result: OnResult) -> list[widgets.Widget]:
        place = widgets.VBox()
        return [self._button(text, make_job, on_result, place), place]

    def run(self, make_job: MakeJob, on_result: OnResult) -> None:
        """Wait for the job, and raise what it raises."""
        if self._job:
            raise ExplorerError("This widget is already running. Wait for it, or press Cancel.")
        job: Job[Any] = make_job(progress=self._report)
        self._move_to(self.status)
        self._set_busy(job)
        try:
            on_result(job.run())
        finally:
            self._set_busy(None)

    def start(self, make_job: MakeJob, on_result: OnResult, on_end: Callable[[], None]) -> None:
        """As a button would. `on_end` is called however it ends, and at once if another job is running."""
        if self._job:
            self.say("This widget is already running. Wait for it, or press Cancel.")
        elif job := self._start(make_job, on_result, self.status):
            job.add_done_callback(lambda _job: on_end())
            return
        on_end()

    def cancel(self) -> None:
        if job := self._job:
            self._text.value = "Cancelling"
            job.cancel()

    def say(self, text: str, *, is_error: bool = True) -> None:
        self.message.value = escape(in_words_of_controls(text))
        self.message.layout.display = None if text else "none"
        (self.message.add_class if is_error else self.message.remove_class)("fx-is-error")

    def _button(
        self, text: str, make_job: MakeJob, on_result: OnResult, place: widgets.Box, **style: Any
    ) -> widgets.Button:
        self._buttons.append(button := widgets.Button(description=text, **style))
        button.on_click(lambda _button: self._start(make_job, on_result, place))
        return button

    def _move_to(self, place: widgets.Box) -> None:
        self.say("")
        if place is not self._place:
            place.children, self._place.children, self._place = self._place.children, (), place

    def _start(self, make_job: MakeJob, on_result: OnResult, place: widgets.Box) -> Job[Any] | None:
        if self._job:  # a second click can arrive before the button is disabled
            return None
        self._move_to(place)
        try:
            job: Job[Any] = make_job(progress=self._report)
        except Exception as error:
            self.say(message_of(error))
            return None
        self._set_busy(job)
        IN_BACKGROUND.add(self)
        on_idle_interrupt(_cancel_all)
        job.add_done_callback(lambda job: self._finish(job, on_result))
        job.start()
        return job

    def _finish(self, job: Job[Any], on_result: OnResult) -> None:
        try:
            result = job.outcome()
            self.say("\n".join(text for text in job.warnings if text not in result.notes))  # a plot has its notes
            on_result(result)
        except Cancelled:
            self.say("Cancelled.", is_error=False)
        except Exception as error:
            self.say(message_of(error))
        finally:
            IN_BACKGROUND.discard(self)
            self._set_busy(None)

    def _report(self, done: int, total: int, text: str) -> None:
        self._bar.value, self._text.value = done / max(total, 1), escape(text)

    def _set_busy(self, job: Job[Any] | None) -> None:
        self._report(0, 1, "Waiting for the worker")
        self._job = job
        self._progress.layout.display = None if job else "none"
        for button in self._buttons:
            button.disabled = job is not None


def _cancel_all() -> None:
    for runner in list(IN_BACKGROUND):
        runner.cancel()
