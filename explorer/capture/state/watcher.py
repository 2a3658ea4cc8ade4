"""Sees which code a program runs while it is traced, and lets an interrupt in only where that is safe."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import logging
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from explorer.capture.state.code import is_ours, lines_of, only_reports, owner_of
from explorer.capture.state.copies import Globals
from explorer.capture.state.footprint import Footprint
from explorer.capture.state.holders import Owner
from explorer.capture.state.natives import package_of_function
from explorer.capture.state.outside import ASKS_ID, Outside
from explorer.capture.state.own_writes import OwnWrites
from explorer.capture.state.snapshot import PythonState
from explorer.capture.state.walk import Seen
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals import without_torch_function
from explorer.torch_internals.settings import adds_python_to_backward, setting_in_python

_READS_VARIABLE = type(os.environ).__getitem__.__code__
_READS_ALL_VARIABLES = (type(os.environ).__iter__.__code__, type(os.environ).__len__.__code__)


class _Role(enum.Enum):
    """Whose code a frame runs, which decides whether it is watched."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()  # and NumPy. It works for whoever called it
    OURS = enum.auto()
    SILENT = enum.auto()  # nothing counts until it returns


_PROGRAM = (_Role.USER, _Role.LIBRARY)


class Watcher:
    """Follows a traced program through Python's trace and profile functions.

    Each piece of code joins the state before it runs, so whatever it changes can be put back.

    `on_line` is given the names on each line of the program before that first runs.
    """

    def __init__(self, state: PythonState, seen: tuple[Seen, ...], on_line: Callable[[frozenset[str]], None]) -> None:
        self.seen = list(seen)
        self.shared_code: dict[int, Seen] = {}  # what ran with its real globals
        self.footprint, self.outside = Footprint(), Outside()
        self.own_writes = OwnWrites(state, self.footprint)
        self.has_python_backward = self.asks_identity = False
        self._state, self._on_new_line = state, on_line
        self._known = {id(code) for code, _ in seen}
        self._roles: dict[int, tuple[_Role, object]] = {}
        self._silent: FrameType | None = None
        self._is_collecting = False
        self._import = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        profile, trace = sys.getprofile(), sys.gettrace()
        self._thread = threading.get_ident()
        gc.callbacks.append(self._on_collection)
        sys.settrace(self._on_frame)
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)
            is_displaced = sys.getprofile() != self._on_event or sys.gettrace() != self._on_frame
            sys.setprofile(profile if callable(profile) else None)
            sys.settrace(trace)
            if hasattr(profile, "enable"):  # cProfile's
                profile.enable()  # type: ignore[union-attr]
            self._silent = None
        if is_displaced and self.seen:
            start = Origin.at(self.seen[0].code.co_filename, self.seen[0].code.co_firstlineno)
            self.outside.unwatched.setdefault("starts a debugger or a profiler, which hides what it reads", start)

    def is_called_by_program(self, method: str) -> bool:
        """Whether the program, and not torch, called this method of a tensor. Ask inside a torch function mode."""
        frame: FrameType | None = sys._getframe()
        on_the_way = (method, "handle_torch_function", "__torch_function__")
        while frame and (self._role(frame) is _Role.OURS or frame.f_code.co_name in on_the_way):
            frame = frame.f_back
        return not self._silent and frame is not None and self._role(self._client(frame)) in _PROGRAM

    def _on_frame(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        """Adds a frame's code to the state as it starts. Python calls this before the profile function."""
        if self._is_collecting:
            return None
        if self._silent:
            if frame.f_code.co_name == "_find_and_load" and self._silent.f_code.co_name != "_find_and_load":
                self._keep_import()
            return None
        role = self._role(frame)
        if role is _Role.SILENT:
            self._silent = frame
            if frame.f_code.co_name == "_find_and_load":
                self._keep_import()
            return None
        if role is _Role.TORCH:
            self._on_torch_function(frame)
            return None
        if role is _Role.OURS or (role is _Role.PYTHON and self._role(self._client(frame)) not in _PROGRAM):
            return None
        code, seen = frame.f_code, _seen_in(frame)
        if role is not _Role.PYTHON and seen.globals is frame.f_globals:
            self.shared_code[id(code)] = seen
        if code is _READS_VARIABLE or code in _READS_ALL_VARIABLES:
            self.outside.note_variable(frame.f_locals["self"], frame.f_locals.get("key"))
        elif code is random.Random.seed.__code__:
            self.outside.note_seed(frame.f_locals["self"], frame.f_locals["a"])
        if id(code) not in self._known:
            self._known.add(id(code))
            self.seen.append(seen)
            with without_torch_function():
                self._state.add_code(seen)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "line" and not self.footprint.knows(frame.f_code, frame.f_lineno):
            self.footprint.add(_seen_in(frame), frame.f_lineno, self._line_to_blame(frame))
            if self._role(frame) in _PROGRAM and (line := lines_of(frame.f_code).get(frame.f_lineno)):
                self._on_new_line(line.loaded)
        return self._on_line

    def _on_collection(self, phase: str, _counts: Any) -> None:
        """Looks away while the collector runs. What a finalizer does is not the interrupted line's doing."""
        self._is_collecting = phase == "start" and threading.get_ident() == self._thread

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._is_collecting:
            return
        if self._silent:
            if event == "return" and frame is self._silent:
                self._silent = None
                self._import.close()
                if issubclass(type(argument), logging.Logger):  # the result of `getLogger`
                    self.outside.note_logger(argument)
        elif event == "c_call":
            self._on_native_call(frame, argument)
        elif event == "c_return":
            self.own_writes.note_return(argument)
            self.outside.note_return(argument)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        role = self._role(self._client(frame))
        self.has_python_backward |= adds_python_to_backward(function)
        if role is _Role.OURS:
            return
        if role is _Role.TORCH and package_of_function(function) != "torch":
            return
        if function is id and self._role(frame) is _Role.USER:
            self.asks_identity = True
            self.outside.refuse(ASKS_ID, lambda: Origin.at(*self._line_to_blame(frame)))
        if role is not _Role.TORCH or not _keeps_random_state(frame):
            self.outside.note_call(function, lambda: Origin.at(*self._line_to_blame(frame)))

    def _on_torch_function(self, frame: FrameType) -> None:
        name = frame.f_code.co_name
        self.has_python_backward |= name in ("register_hook", "apply")
        read = setting_in_python(frame.f_globals, name)
        if read and frame.f_back and self._role(frame.f_back) is not _Role.OURS:
            self.outside.questions.add_setting(read, [read])

    def _keep_import(self) -> None:
        """Keeps what the import that is starting registers, since it will not happen again."""
        self._import.close()
        self._import.enter_context(self._state.changes_kept())

    def _role(self, frame: FrameType) -> _Role:
        code = frame.f_code
        if id(code) not in self._roles:
            role = _role_of(frame.f_globals.get("__name__"), code.co_filename)
            self._roles[id(code)] = _Role.SILENT if code.co_name == "__torch_dispatch__" else role, code
        return self._roles[id(code)][0]

    def _client(self, frame: FrameType) -> FrameType:
        """The frame itself or, if it is Python's own, the one that it works for."""
        while frame.f_back and self._role(frame) is _Role.PYTHON:
            frame = frame.f_back
        return frame

    def _line_to_blame(self, frame: FrameType) -> tuple[str, int]:
        """The innermost line of the user's within the traced call, or else of a library's."""
        found = None
        each: FrameType | None = frame
        while each and each.f_code.co_name != "flat_fn":
            role = self._role(each)
            if role is _Role.USER:
                return each.f_code.co_filename, each.f_lineno
            if role is _Role.LIBRARY and not found:
                found = each.f_code.co_filename, each.f_lineno
            each = each.f_back
        return found or (frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _role_of(module: Any, file: str) -> _Role:
    owner = owner_of(module, file)
    if owner is Owner.USER:
        return _Role.USER
    if owner is Owner.LIBRARY:
        return _Role.LIBRARY
    if is_ours(module):
        return _Role.OURS
    if only_reports(module):
        return _Role.SILENT
    return _Role.TORCH if is_torchs(file) or module.partition(".")[0] == "torch" else _Role.PYTHON


def _seen_in(frame: FrameType) -> Seen:
    names = frame.f_globals
    return Seen(frame.f_code, names.real if type(names) is Globals else names)


def _keeps_random_state(frame: FrameType) -> bool:
    """Whether a frame saves or restores torch's generators, as a checkpoint does, and every trace."""
    return frame.f_code.co_name in ("get_rng_state", "set_rng_state")


@contextlib.contextmanager
def watching_paused() -> Iterator[None]:
    """Stops watching inside, which is for torch's own tracing code: that is most of what runs."""
    profile, trace = sys.getprofile(), sys.gettrace()
    is_watched = isinstance(getattr(profile, "__self__", None), Watcher)
    if is_watched:
        sys.setprofile(None)
        sys.settrace(None)
    try:
        yield
    finally:
        if is_watched:
            sys.settrace(trace)
            sys.setprofile(profile)


class Interrupts:
    """Holds back Ctrl-C until `check` or the end, unless the user's code is running. A second one does not wait.

    In the middle of torch's code or ours, it could leave a tracing mode on or the state half restored.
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
        is_users = frame and _seen_in(frame).owner is Owner.USER and not frame.f_code.co_filename.startswith("<")
        if self._is_waiting or is_users:
            self._is_waiting = False
            raise KeyboardInterrupt
        self._is_waiting = True
