"""Follows a loop of the user's as it runs, with Python's trace function."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from explorer.script.loading import LineClock
from explorer.script.loop import Loop
from explorer.torch_internals.dynamo import never_compile


class Following:
    """Make it inside the loop. It lasts until it is closed, however often the loop is entered again.

    on_pass: is called just before each pass of the body.
    on_leaving: is called as the loop ends, and told whether an exception ends it.
    on_line: is called just before each of the loop's lines, after `on_pass`.
    clock: is stopped at each event, so that whoever starts it on a line times only that.
    """

    def __init__(
        self,
        loop: Loop,
        on_pass: Callable[[FrameType], None],
        on_leaving: Callable[[FrameType, bool], None],
        on_line: Callable[[FrameType], None],
        clock: LineClock,
    ) -> None:
        self._on_line, self._clock = on_line, clock
        self.loop, self._on_pass, self._on_leaving = loop, on_pass, on_leaving
        self.is_inside, self._is_open, self._has_failed = True, True, False
        frame = next(frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is loop.code)
        self._earlier, self._line = sys.gettrace(), frame.f_lineno
        frame.f_trace = self._on_event
        sys.settrace(self._on_call)

    def close(self) -> None:
        self._is_open = False
        self._clock.stop()
        sys.settrace(self._earlier)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a call that the loop cannot be in. Tracing slows every function, and Dynamo's most."""
        before = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            if self._is_open:
                sys.settrace(before)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Callable[..., Any] | None:
        return self._on_event if frame.f_code is self.loop.code else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        loop = self.loop
        if not self._is_open:
            return None
        self._clock.stop()
        if event == "exception":
            self._has_failed |= not issubclass(argument[0], StopIteration)
        elif event == "line":
            before, self._line = self._line, frame.f_lineno
            if loop.starts_pass(before, self._line):
                self.is_inside, self._has_failed = True, False
                self._on_pass(frame)
            elif not loop.spans(self._line):
                self._leave(frame)
            if self.is_inside and self._is_open:
                self._on_line(frame)
        elif not loop.code.co_flags & inspect.CO_GENERATOR:  # which returns at each yield
            self._line = 0
            self._leave(frame)
        return self._on_event

    def _leave(self, frame: FrameType) -> None:
        if self.is_inside:
            sys.call_tracing(self._on_leaving, (frame, self._has_failed))
            self.is_inside = False


never_compile(Following._on_call)  # noqa: SLF001
