"""The command's own side of a run: it starts the keeper, waits, and prints the report."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from explorer.errors import ExplorerError
from explorer.files import write_bytes
from explorer.scratch.overlay import delete_scratch, make_scratch
from explorer.script import report
from explorer.script.exchange import SCRATCH_VARIABLE, STARTUP, Ending, Finding, Interrupt, Request, Stop
from explorer.script.watch import NO_MODEL

_BY_SIGNAL = 128  # plus its number, as a shell gives the status
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Nobody would miss these.
_UNREMARKABLE = re.compile(
    r"/dev/shm/(sem\.|__KMP)|.*\.pyc$|.*/(__pycache__|torchinductor_\w+|\.nv|\.triton|\.cache/torch/kernels)(/|$)"
)


def launch(command: Sequence[str], page: Path | None, gpu: str | None, is_dry: bool, wants_json: bool) -> int:
    """Run the script with its writes held back, print the report, and give the exit status."""
    if SCRATCH_VARIABLE in os.environ:
        raise ExplorerError("This is already a script that `python -m explorer` runs.")
    flags = [flag for flag in sys.orig_argv[1 : -len(sys.argv)] if re.fullmatch(r"-(u|s|O+)", flag)]
    python = [sys.executable, *flags]
    request = Request(list(command), python, sys.prefix, gpu, is_dry, bool(page), wants_json, _hub_cache(), os.getpid())
    scratch = make_scratch()
    try:
        request.send(scratch)
        keeper = [sys.executable, os.path.join(STARTUP, "explorer_without_torch.py"), scratch]
        with _interrupting(scratch) as signals:
            status = subprocess.call(keeper, stdout=2 if wants_json else None, start_new_session=True)
        if signals:
            return _BY_SIGNAL + signals[0]
        if not Ending.is_in(scratch):
            raise ExplorerError(f"The process that runs the script ended with status {status}.")
        return _conclude(scratch, request, page)
    finally:
        delete_scratch(scratch)


def _hub_cache() -> str:
    """Where huggingface_hub will download to."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return os.path.realpath(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub")))


@contextlib.contextmanager
def _interrupting(scratch: str) -> Iterator[list[int]]:
    """Have a signal that would end this process end the run first. Gives those that came."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        Interrupt().send(scratch)

    with contextlib.ExitStack() as undo:
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                undo.callback(signal.signal, number, signal.signal(number, interrupt))
        yield received


def _conclude(scratch: str, request: Request, page: Path | None) -> int:
    ending, name = Ending.read(scratch), Path(request.script).name
    held_back = _as_shown([path for path in ending.held_back if not _UNREMARKABLE.match(path)])
    new_files = _as_shown(ending.new_files)
    files = report.about_files(held_back, new_files)
    found: Finding
    if stopped := Stop.is_in(scratch):
        found = stop = Stop.read(scratch)
        when = "before a write that could not be held back" if stop.before_write else "after a few steps"
        how = f"Stopped {name} {when}."
    elif ending.status == 0:
        found = Finding.read(scratch) if Finding.is_in(scratch) else Finding(error=NO_MODEL)
        how = f"{name} ran to its end."
    else:
        return _failed(name, -signal.SIGTERM if ending.status is None else ending.status, files)
    if found.figures is None:
        raise ExplorerError(" ".join([how, str(found.error), *files]))
    if request.wants_json:
        facts = {"script": request.script, "stopped": stopped, "recorded": found.recorded, "notes": found.notes}
        facts |= {"held_back": held_back, "new_files": new_files, "page": page and str(page)}
        print(how, *files, file=sys.stderr)
        print(json.dumps({"format": 1, **facts, **found.figures}, indent=1), flush=True)
    else:
        summary = report.wrapped([f"{how} Recorded {found.recorded}.", *files, *found.notes])
        text = f"\n{found.lead}\n\n{summary}\n\n{found.figures}"
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    if found.error:
        raise ExplorerError(found.error)
    if page and found.page:
        print(f"\nWrote {write_bytes(page, Path(found.page).read_bytes())}", file=sys.stderr)
    return 0


def _failed(name: str, status: int, files: Sequence[str]) -> int:
    if status < 0:
        print(f"{name} was ended by a signal: {signal.strsignal(-status)}.", file=sys.stderr)
    if files:
        print(report.wrapped(files), file=sys.stderr)
    return _BY_SIGNAL - status if status < 0 else status


def _as_shown(paths: Sequence[str]) -> list[str]:
    """Those in the working folder come first, and are relative to it."""
    here = os.path.join(os.getcwd(), "")
    return sorted((path.removeprefix(here) for path in paths), key=os.path.isabs)
