"""A loky process that runs one call at a time, and says what it was doing if it dies."""

from __future__ import annotations

import atexit
import contextlib
import copy
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import resource_tracker
from multiprocessing.connection import Pipe, wait
from typing import Any

import torch
from loky.backend import get_context
from loky.backend import resource_tracker as loky_resource_tracker
from loky.backend.utils import kill_process_tree

from explorer.errors import ExplorerError, ExplorerWarning
from explorer.progress import Progress

Notice = tuple[type[Warning], str]

_PR_SET_PDEATHSIG = 1
_WINDOWS_CRASH = 0xC0000000  # where the exit codes of faults begin
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 3
_PROCESS_NAME = "explorer-worker"


class Cancelled(ExplorerError):
    def __init__(self, message: str = "The run was cancelled.") -> None:
        super().__init__(message)


class Worker:
    """Starts on first use, and again after a crash. On Linux it dies with the thread that started it."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._process: Any = None
        self._pipe: Any = None
        self._is_busy = False

    def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        progress: Progress,
        notices: list[Notice],
        cancelled: threading.Event,
    ) -> Any:
        """`function(*args, progress)` in the worker. Its warnings are appended to `notices`."""
        doing = "Starting the worker process"
        try:
            if not (self._process and self._process.is_alive()):
                progress(0, 1, doing)
                self._start()
            self._is_busy = True
            self._pipe.send((function, args))
            while True:
                kind, *content = self._receive(cancelled)
                if kind == "progress":
                    doing = content[-1]
                    progress(*content)
                elif kind == "warning":
                    notices.append(content[0])
                else:
                    break
        except (EOFError, ConnectionError) as lost:
            # A failed send holds a view of its BytesIO. Collecting the two in a cycle can crash Python 3.12.
            traceback.clear_frames(lost.__traceback__)
            self._process.join(_EXIT_SECONDS)
            code = self._process.exitcode
            self.close()
            if code == -signal.SIGINT:
                raise Cancelled("The run was interrupted.") from None
            cause = _cause_of_death(code)
            raise ExplorerError(f"The worker process {cause} {during(doing)}. The next run starts a new one.") from None
        except BaseException:
            self.close()
            raise
        if kind == "fault":
            self.close()
        self._is_busy = False
        if kind == "result":
            return content[0]
        raise content[0]

    def close(self) -> None:
        """An idle worker gets a moment to exit by itself, and a busy one is killed."""
        process, self._process = self._process, None
        if process:
            atexit.unregister(self.close)
            if not self._is_busy:
                self._pipe.close()
                process.join(_EXIT_SECONDS)
            if process.is_alive():
                kill_process_tree(process)

    def _start(self) -> None:
        self.close()
        self._pipe, theirs = Pipe()
        with theirs, _interrupts_held():
            process = get_context("loky").Process(
                target=_serve, name=_PROCESS_NAME, args=(theirs, os.getpid()), env=self._environment
            )
            process.start()
        self._process = process
        atexit.register(self.close)

    def _receive(self, cancelled: threading.Event) -> Any:
        while not cancelled.is_set():
            if wait([self._pipe], _POLL_SECONDS):
                return self._pipe.recv()
            # A compiler that the worker started can hold the pipe open after the worker is gone.
            if not (self._process.is_alive() or self._pipe.poll()):
                raise EOFError
        raise Cancelled


def is_worker() -> bool:
    return multiprocessing.current_process().name == _PROCESS_NAME


def during(doing: str) -> str:
    return f"while {doing[:1].lower()}{doing[1:]}"


def _cause_of_death(code: int | None) -> str:
    if code is not None and code >= _WINDOWS_CRASH:
        return f"crashed with status 0x{code:X}"
    if code is None or code >= 0:
        return f"exited with status {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    hint = ", which often means that the machine ran out of memory," if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A process started here holds them until `_serve`. One that reached its imports would look like a crash."""
    if sys.platform == "win32":
        yield
        return
    # Starting a tracker lifts the hold.
    resource_tracker.ensure_running()
    loky_resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(pipe: Any, parent: int) -> None:
    # A watchdog thread would not do: nvFuser holds the GIL while it compiles.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
    # Or classes from notebook cells would seem to belong to loky. On Windows it starts us with -c, and there is none.
    vars(sys.modules["__main__"]).pop("__file__", None)
    # Jupyter interrupts the whole process group. That ends a run even if no cell waits for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            call = pipe.recv()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            answer = _answer(pipe, *call)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            gc.collect()
            with contextlib.suppress(RuntimeError):  # after a CUDA fault
                torch.cuda.empty_cache()
            pipe.send(answer)


def _answer(pipe: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    def forward(message: Warning | str, category: type[Warning], *_: Any) -> None:
        known = category is ExplorerWarning or category.__module__ == "builtins"
        pipe.send(("warning", (category if known else UserWarning, str(message))))

    with warnings.catch_warnings():
        warnings.showwarning = forward  # type: ignore[assignment]
        try:
            return "result", function(*args, lambda *step: pipe.send(("progress", *step)))
        except Exception as error:
            is_ours = isinstance(error, ExplorerError)
            sent = copy.copy(error) if is_ours else ExplorerError(f"{type(error).__name__}: {error}")
            if error.__cause__ or not is_ours:
                sent.add_note("In the worker process:\n" + traceback.format_exc())
            return "error" if _cuda_is_healthy() else "fault", sent


def _cuda_is_healthy() -> bool:
    """After a fault, every CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
