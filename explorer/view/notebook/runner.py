"""Does a widget's slow work, one task at a time, and shows its progress, warnings and errors."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from explorer.errors import ExplorerError
from explorer.progress import Progress
from explorer.view.notebook.controls import in_words_of_controls, message_of, styled
from explorer.view.notebook.kernel import on_idle_interrupt

IN_BACKGROUND: set[Runner] = set()  # of all widgets, those with a task that no cell waits for


@dataclass(eq=False)
class Task:
    """A job, and what to do when it ends. Exactly one of `on_result` and `on_failure` is called.

    make_job: takes progress=, and gives a `Job` or a `Background`.
    on_failure: is given the error in words, or None if the task was stopped.
    progress: for a task that shows its own progress and errors. Such a task gives way to any later one.
    place: the box that shows its progress, if that is not the runner's `status`.
    """

    make_job: Callable[..., Any]
    on_result: Callable[[Any], object]
    on_failure: Callable[[str | None], object] = lambda _error: None
    progress: Progress | None = None
    place: widgets.Box | None = None
    job: Any = None
    step: tuple[int, int, str] = (0, 1, "Waiting for earlier work to end")
    is_cancelled: bool = False
    is_withdrawn: bool = False
    is_outdated: bool = False  # the settings on screen have changed since it was asked for


class Runner:
    """Tasks take turns, since one would disturb another's times. Their callbacks are called with `lock` held."""

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self._changed = threading.Condition(lock)  # type: ignore[arg-type]
        self._tasks: list[Task] = []  # the first is running
        self._buttons: list[widgets.Button] = []
        self._bar, self._text = widgets.FloatProgress(max=1), widgets.HTML()
        cancel = widgets.Button(description="Cancel")
        cancel.on_click(lambda _button: self._cancel(self.shown))
        self._progress = styled(widgets.HBox([self._bar, cancel, self._text]), "progress")
        self.message = styled(widgets.HTML(), "message")
        self.status = self._place = widgets.VBox([self._progress, self.message])
        self._show_tasks()
        self.say("")

    @property
    def shown(self) -> Task | None:
        """The task that the progress bar is about."""
        return next((task for task in list(self._tasks) if not task.progress and not task.is_withdrawn), None)

    def button(self, text: str, make_task: Callable[[], Task], **style: Any) -> widgets.Button:
        """A button whose progress goes to `status`."""
        return self._button(text, make_task, self.status, **style)

    def button_with_status(self, text: str, make_task: Callable[[], Task]) -> list[widgets.Widget]:
        place = widgets.VBox()
        return [self._button(text, make_task, place), place]

    def run(self, make_task: Callable[[], Task]) -> None:
        """Do a task on this thread, and raise what it raises."""
        with self._changed:
            if self.shown:
                raise ExplorerError("This widget is already running. Wait for it, or press Cancel.")
            self._make_way()
            self._changed.wait_for(lambda: not self._tasks)
            task = make_task()
            task.job = task.make_job(progress=partial(self._report, task))
            self.say("")
            self._tasks.append(task)
            self._show_tasks()
        try:
            result = task.job.run()
            with self._changed:
                task.on_result(result)
        finally:
            self._remove(task)

    def submit(self, task: Task) -> None:
        """Start a task in the background, once those before it have ended."""
        with self._changed:
            self._make_way()
            if not task.progress:
                self.say("")
            try:
                task.job = task.make_job(progress=partial(self._report, task))
            except Exception as error:
                self._move_to(task)
                self._fail(task, message_of(error))
                return
            self._tasks.append(task)
            self._report(task, *task.step)
            self._show_tasks()
            on_idle_interrupt(cancel_background_work)
            if len(self._tasks) == 1:
                self._start(task)

    def withdraw(self, task: Task | None) -> None:
        """Stop a task that is no longer wanted. It leaves the screen at once, though its job may take a while."""
        with self._changed:
            if task not in self._tasks or task.is_withdrawn:
                return
            task.is_withdrawn = True
            task.on_failure(None)
            self._cancel(task)
            self._show_tasks()

    def cancel_all(self) -> None:
        with self._changed:
            for task in self._tasks[::-1]:  # or the end of one would start the next
                self._cancel(task)

    def note_change(self) -> None:
        """Forget the message, which was about settings that have left the screen."""
        self.say("")
        for task in self._tasks:
            task.is_outdated = True

    def say(self, text: str, *, is_error: bool = True) -> None:
        self.message.value = escape(in_words_of_controls(text))
        self.message.layout.display = None if text else "none"
        (self.message.add_class if is_error else self.message.remove_class)("fx-is-error")

    def _button(self, text: str, make_task: Callable[[], Task], place: widgets.Box, **style: Any) -> widgets.Button:
        def press(_button: widgets.Button) -> None:
            with self._changed:
                if not self.shown:  # a second click can arrive before the button is disabled
                    task = make_task()
                    task.place = place
                    self.submit(task)

        self._buttons.append(button := widgets.Button(description=text, **style))
        button.on_click(press)
        return button

    def _make_way(self) -> None:
        for task in self._tasks[::-1]:
            if task.progress:
                self.withdraw(task)

    def _start(self, task: Task) -> None:
        IN_BACKGROUND.add(self)
        self._report(task, 0, 1, "Starting")
        task.job.add_done_callback(lambda _job: self._finish(task))
        task.job.start()

    def _cancel(self, task: Task | None) -> None:
        with self._changed:
            if task not in self._tasks or task.is_cancelled:
                return
            self._report(task, *task.step[:2], "Cancelling")
            task.is_cancelled = True
            if task is self._tasks[0]:
                task.job.cancel()
            else:
                self._finish(task)

    def _finish(self, task: Task) -> None:
        with self._changed:
            try:
                if not task.is_cancelled:
                    self._deliver(task)
                elif not task.is_withdrawn:
                    self._fail(task, None)
            finally:
                self._remove(task)

    def _deliver(self, task: Task) -> None:
        try:
            result = task.job.outcome()
            if warnings := [text for text in task.job.warnings if text not in result.notes]:  # a plot has its notes
                self._say_of(task, "\n".join(warnings))
            task.on_result(result)
        except Exception as error:
            self._fail(task, message_of(error))

    def _fail(self, task: Task, error: str | None) -> None:
        if not task.progress and error:
            self._say_of(task, error)
        elif not task.progress:
            self.say("Cancelled.", is_error=False)
        task.on_failure(error)

    def _say_of(self, task: Task, text: str) -> None:
        self.say(f"With the settings before the last change: {text}" if task.is_outdated else text)

    def _remove(self, task: Task) -> None:
        with self._changed:
            was_running = task is self._tasks[0]
            self._tasks.remove(task)
            if not self._tasks:
                IN_BACKGROUND.discard(self)
            self._show_tasks()
            self._changed.notify_all()
            if was_running and self._tasks:
                self._start(self._tasks[0])

    def _report(self, task: Task, done: int, total: int, text: str) -> None:
        if task.is_cancelled:
            return
        task.step = done, total, text
        if task.progress:
            task.progress(*task.step)
        elif task is self.shown:
            self._show_step(*task.step)

    def _show_step(self, done: int, total: int, text: str) -> None:
        self._bar.value, self._text.value = done / max(total, 1), escape(text)

    def _show_tasks(self) -> None:
        if task := self.shown:
            self._move_to(task)
            self._show_step(*task.step)
        self._progress.layout.display = None if task else "none"
        for button in self._buttons:
            button.disabled = task is not None

    def _move_to(self, task: Task) -> None:
        place = task.place or self.status
        if place is not self._place:
            place.children, self._place.children, self._place = self._place.children, (), place


def cancel_background_work() -> None:
    """Cancel the tasks of every widget, as an interrupt asks."""
    for runner in list(IN_BACKGROUND):
        runner.cancel_all()
