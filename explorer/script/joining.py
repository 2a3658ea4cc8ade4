"""What each Python process of the script's does as it starts. It loads torch only once the script does."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from explorer.scratch import programs
from explorer.scratch.imports import AfterImport, LookAgain
from explorer.scratch.interception import COMPILERS, Hold, hold_in_process, innermost_caller
from explorer.scratch.overlay import CannotHold, Overlay
from explorer.script.exchange import SCRATCH_VARIABLE, STARTUP, Request, Stop, Untraced

_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def join() -> None:
    scratch = os.environ.get(SCRATCH_VARIABLE)
    if not scratch:
        return
    try:
        request = Request.read(scratch)
        if Untraced.is_in(scratch):
            hold_in_process(_ScriptsHold(Overlay(scratch, request.downloads)))
    except Exception as error:  # Python would print it, and go on to run the script with nothing held back
        print(f"error: The script's writes cannot be held back: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    sys.meta_path.append(LookAgain())
    if sys.prefix == request.prefix:
        if _PACKAGES not in sys.path:
            sys.path.append(_PACKAGES)
        AfterImport("explorer", lambda _: importlib.import_module("explorer.script.session").current_session())
        AfterImport("torch", lambda _: importlib.import_module("explorer"))


def stop_with(stop: Stop, scratch: str) -> NoReturn:
    """Wait for the keeper. An exception would run the script's handlers, and an exit its parent's."""
    flush_output()
    stop.send(scratch)
    while True:
        threading.Event().wait()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(AttributeError, ValueError, OSError):  # the script's own, or closed
            stream.flush()  # type: ignore[union-attr]


class _ScriptsHold(Hold):
    def may_start(self, command: Sequence[str], environment: Mapping[Any, Any]) -> bool:
        will_join = SCRATCH_VARIABLE in environment and STARTUP in environment.get("PYTHONPATH", "")
        if will_join and programs.is_this_python(command):
            return True
        return bool(innermost_caller(COMPILERS)) or programs.only_reads(command)

    def refuse(self, error: CannotHold) -> NoReturn:
        self.calls.run(True, stop_with, Stop(error=str(error), before_write=True), self.calls.overlay.root)
        raise error
