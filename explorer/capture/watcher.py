"""Sees which Python code a program runs while it is traced, and lets an interrupt in only where that is safe."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from explorer.capture.code import owner_of
from explorer.capture.holders import Owner
from explorer.capture.state import PythonState
from explorer.capture.walk import Seen
from explorer.torch_internals import without_torch_function

# What these give comes from outside the process, so no check could see it change.
_OUTSIDE = {
    **dict.fromkeys(("time", "time_ns", "monotonic", "perf_counter", "datetime.now", "date.today"), "the time"),
    **dict.fromkeys(("open", "input", "urandom"), "what it reads from outside Python"),
}


class Watcher:
    """Each piece of code joins the state before it runs, so whatever it changes can be put back."""

    def __init__(self, state: PythonState, seen: tuple[Seen, ...]) -> None:
        self.seen = list(seen)
        self.outside: dict[str, None] = {}
        self._state = state
        self._known = {id(code): code for code, _ in seen}
        self._import: tuple[FrameType, contextlib.AbstractContextManager[None]] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            if hasattr(earlier, "enable"):  # cProfile's
                earlier.enable()  # type: ignore[union-attr]

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._import:
            if event == "return" and frame is self._import[0]:
                self._import[1].__exit__(None, None, None)
                self._import = None
        elif event == "call":
            code = frame.f_code
            if code.co_name == "_find_and_load":  # an import happens once, so what it registers must stay
                self._import = frame, self._state.changes_kept()
                self._import[1].__enter__()
            elif id(code) not in self._known:
                self._known[id(code)] = code
                if _owner(frame) in (Owner.USER, Owner.LIBRARY):
                    self.seen.append(Seen(code, frame.f_globals))
                    with without_torch_function():
                        self._state.add_code(self.seen[-1])
        elif event == "c_call" and argument.__qualname__ in _OUTSIDE and _owner(frame) is Owner.USER:
            self.outside[_OUTSIDE[argument.__qualname__]] = None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For torch's own tracing code, which is most of what runs."""
    earlier = sys.getprofile()
    is_ours = isinstance(getattr(earlier, "__self__", None), Watcher)
    if is_ours:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours:
            sys.setprofile(earlier)


class Interrupts:
    """In the middle of torch's code or ours, an interrupt could leave a tracing mode on or the state half restored.

    So it waits for `check`, or for the end. A second one does not wait.
    """

    def __init__(self) -> None:
        self._is_waiting = False
        is_main = threading.current_thread() is threading.main_thread()
        self._is_ours = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def __enter__(self) -> Interrupts:
        if self._is_ours:
            signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_error: object) -> None:
        if self._is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self.check()

    def check(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            raise KeyboardInterrupt

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        if self._is_waiting or (frame and _owner(frame) is Owner.USER and frame.f_code.co_filename[:1] != "<"):
            self._is_waiting = False
            raise KeyboardInterrupt
        self._is_waiting = True


def _owner(frame: FrameType) -> Owner | None:
    return owner_of(frame.f_globals.get("__name__"), frame.f_code.co_filename)
