"""The process between the command and the script. It runs the script, holds back its writes, and ends all of it.

It has a session of its own, so it does that even if the command is killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil

from explorer.scratch import backstop
from explorer.scratch.caches import caches_moved_into
from explorer.scratch.overlay import CannotHold, Overlay, delete_scratch
from explorer.scratch.traced import ALL_THREADS, Traced, can_trace
from explorer.script.exchange import SCRATCH_VARIABLE, STARTUP, Ending, Interrupt, Request, Stop, Untraced

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 60  # a process that holds much of a GPU's memory takes a while to die
_PR_SET_CHILD_SUBREAPER = 36


def keep(scratch: str) -> None:
    request = Request.read(scratch)
    overlay = Overlay(scratch, request.downloads)
    overlay.stand_in_for(os.path.realpath(tempfile.gettempdir()))
    signal.signal(signal.SIGTERM, lambda *_: Interrupt().send(scratch))
    if sys.platform == "linux":  # a daemon then stays among our children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    made = _make_folders(request.downloads)
    script = status = None
    try:
        script = _start(request, overlay)
        while status is None and _is_alive(request.asker) and not (Stop.is_in(scratch) or Interrupt.is_in(scratch)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = script.wait(_POLL_SECONDS)
    except CannotHold as error:
        Stop(error=str(error), before_write=True).send(scratch)
    finally:
        _end_all(script.pid if script else None)
        new_files = overlay.finish_downloads()
        for folder in made:
            with contextlib.suppress(OSError):  # it has a download in it
                os.rmdir(folder)
    Ending(status, overlay.held_back(), new_files).send(scratch)
    if not _is_alive(request.asker):
        delete_scratch(scratch)


def _start(request: Request, overlay: Overlay) -> Traced | subprocess.Popen[bytes]:
    command = [*request.python, "-m", "explorer.script.main"]
    writable = [overlay.root, request.downloads]
    variables = os.environ | {
        SCRATCH_VARIABLE: overlay.root,
        "PYTHONPATH": os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "1",
        "TMPDIR": overlay.shortened(overlay.temporary),
    }

    def become_script() -> None:
        os.setsid()
        backstop.forbid_writes_outside(writable)
        os.execve(command[0], command, variables)

    if can_trace(overlay.root):
        return Traced(become_script, overlay)
    Untraced().send(overlay.root)
    # These write from native code.
    variables |= caches_moved_into(overlay.root)
    variables |= {"HF_HUB_DISABLE_XET": "1", "GIT_OPTIONAL_LOCKS": "0"}
    restrict = functools.partial(backstop.forbid_writes_outside, writable) if sys.platform == "linux" else None
    return subprocess.Popen(
        backstop.confined(command, writable), env=variables, start_new_session=True, preexec_fn=restrict
    )


def _make_folders(path: str) -> list[str]:
    """Make a folder, since the backstop can only allow one that exists. Give those that are new, innermost first."""
    missing = []
    while not os.path.lexists(path) and path != os.path.dirname(path):
        missing.append(path)
        path = os.path.dirname(path)
    with contextlib.suppress(OSError):  # then the real run could not download either
        for folder in reversed(missing):
            os.mkdir(folder)
    return missing


def _is_alive(asker: int) -> bool:
    """On Windows a launcher may lie between it and us."""
    if sys.platform == "win32":
        return bool(psutil.pid_exists(asker))
    return os.getppid() == asker


def _end_all(group: int | None) -> None:
    """All are frozen before any is killed, so that none acts on another's death."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline:
        processes = psutil.Process().children(recursive=True)
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    end(process)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # none is left
                if group:
                    os.killpg(group, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG | (ALL_THREADS if sys.platform == "linux" else 0))[0]:
                    pass
        if not processes:
            return
        group = None
        time.sleep(_POLL_SECONDS / 5)
