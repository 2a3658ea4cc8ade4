"""Keeps the repeated calls of a step from the user's files. Other threads write as ever."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import itertools
import logging
import logging.handlers
import multiprocessing.queues
import os
import queue
import sqlite3
import stat
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from explorer.measure.confinement import users_temporary_folder
from explorer.scratch.interception import (
    COMPILERS,
    Hold,
    Intercepted,
    current_hold,
    held_in_thread,
    innermost_caller,
    is_held,
)
from explorer.scratch.overlay import CannotHold, Overlay, delete_scratch, make_scratch

# Whichever of these is the nearest caller says whose write it is: the step's, or a compiler's.
_CALL_THE_STEP = ("explorer.measure.sandbox", "explorer.capture", "torch._inductor.runtime.compile_tasks")
_COMPILE = (
    *COMPILERS,
    *("multiprocessing.util", "multiprocessing.heap"),  # their temporary files must outlast the run
    *("torch._dynamo.convert_frame", "torch._functorch._aot_autograd.autograd_cache"),
    *("explorer.execute.nvfuser", "explorer.execute.building", "explorer.execute.recipes.builder"),
    "explorer.torch_internals.inductor",
)
_BINARY_FILES = (io.RawIOBase, io.BufferedIOBase)  # gzip's too, whose stream a skipped part would break
_WRITING_METHODS = ("write", "writelines", "truncate", "flush", "fileno")
_LOG_HANDLERS = (logging.FileHandler, logging.handlers.QueueHandler, logging.handlers.MemoryHandler)
_QUEUES = (queue.Queue, multiprocessing.queues.Queue)
_SQL_READS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_EVENT_WRITERS = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")


class _StepsHold(Hold):
    """Its scratch folder lasts as long as any thread that the step started."""

    def __init__(self, scratch: Path | None) -> None:
        super().__init__(Overlay(os.path.realpath(scratch) if scratch else make_scratch()))
        self.calls.overlay.stand_in_for(users_temporary_folder())
        if scratch is None:
            weakref.finalize(self, delete_scratch, self.calls.overlay.root)

    def applies(self) -> bool:
        return innermost_caller((*_CALL_THE_STEP, *_COMPILE)) not in _COMPILE

    def refuse(self, error: CannotHold) -> NoReturn:
        raise CannotHold(f"The program is not timed, since that repeats it. {error} Move that out of the step.")


@contextlib.contextmanager
def files_held(scratch: Path | None = None) -> Iterator[None]:
    """What this thread writes in here goes to a scratch folder, is skipped, or is refused."""
    if is_held():
        yield
        return
    hide_from_dynamo()
    hold = _StepsHold(scratch)
    with contextlib.ExitStack() as undo:
        _hold_open_objects(hold, undo)
        with held_in_thread(hold):
            yield


@functools.cache
def hide_from_dynamo() -> None:
    Intercepted.__call__ = torch.compiler.disable(Intercepted.__call__)  # type: ignore[method-assign]


def _hold_open_objects(hold: Hold, undo: contextlib.ExitStack) -> None:
    """Files, logs, databases and queues that are open already, and so never meet the overlay."""
    sink = undo.enter_context(open(os.path.join(hold.calls.overlay.root, "skipped"), "wb", buffering=0))  # noqa: SIM115
    event_writers = tuple(sys.modules[name].EventFileWriter for name in _EVENT_WRITERS if name in sys.modules)

    def divert(target: Any, name: str, other: Callable[..., Any]) -> None:
        own, before = getattr(target, name), vars(target).get(name)

        @torch.compiler.disable
        def either(*args: Any, **kwargs: Any) -> Any:
            return (other if current_hold() is hold else own)(*args, **kwargs)

        vars(target)[name] = either
        if before:
            undo.callback(setattr, target, name, before)
        else:
            undo.callback(vars(target).pop, name, None)

    def refuse_queue(*_args: Any, **_kwargs: Any) -> None:
        hold.refuse(CannotHold("It uses a queue, which another thread or process may act on."))

    def authorize(action: int, *_details: Any) -> int:
        return sqlite3.SQLITE_DENY if action not in _SQL_READS and current_hold() is hold else sqlite3.SQLITE_OK

    kinds = (*_BINARY_FILES, io.TextIOWrapper, *_LOG_HANDLERS, *_QUEUES, sqlite3.Connection, *event_writers)
    for found in _instances_of(kinds):
        if isinstance(found, _LOG_HANDLERS):
            divert(found, "handle", _skip)
        elif isinstance(found, event_writers):
            divert(found, "add_event", _skip)
        elif isinstance(found, _QUEUES):
            divert(found, "put", refuse_queue)
            divert(found, "get", refuse_queue)
        elif isinstance(found, sqlite3.Connection):
            with contextlib.suppress(sqlite3.ProgrammingError):  # it is closed, or is another thread's
                found.set_authorizer(authorize)
                undo.callback(_if_open, found.set_authorizer, None)
        elif not _is_writing_to_disk(found):
            continue
        elif isinstance(found, io.TextIOWrapper):
            # Text must not wait in its buffer, where it would mix with other threads'.
            undo.callback(_if_open, found.reconfigure, write_through=found.write_through)
            found.reconfigure(write_through=True)
        else:
            found.flush()
            for name in (*_WRITING_METHODS, *(() if found.readable() else ("seek", "tell"))):
                divert(found, name, getattr(sink, name))
            divert(found, "close", _skip)


def _instances_of(kinds: tuple[type, ...]) -> list[Any]:
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return list(itertools.compress(everything, map(wanted.__contains__, map(type, everything))))


def _is_writing_to_disk(file: Any) -> bool:
    try:
        return file.writable() and file.fileno() > 2 and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except (OSError, ValueError, AttributeError):  # it is closed, or has no descriptor
        return False


def _if_open(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(ValueError, sqlite3.ProgrammingError):
        method(*args, **kwargs)


def _skip(*_args: Any, **_kwargs: Any) -> None:
    pass
