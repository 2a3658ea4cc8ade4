"""The command's own side of a run: it starts the keeper, waits, and prints the report."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from explorer.errors import ExplorerError
from explorer.files import shortest_path, write_bytes
from explorer.scratch.overlay import delete_scratch, make_scratch
from explorer.script import report
from explorer.script.baseline import Costs, Verdict
from explorer.script.exchange import SCRATCH_VARIABLE, STARTUP, TRACE_FILE, Ending, Finding, Interrupt, Request, Stop
from explorer.script.options import Options
from explorer.script.watch import NO_MODEL

WORSE, ERROR = 1, 2  # exit statuses
_BY_SIGNAL = 128  # plus its number, as a shell gives the status
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Nobody would miss these.
_UNREMARKABLE = re.compile(
    r"/dev/shm/(sem\.|__KMP)|.*\.pyc$|.*/(__pycache__|torchinductor_\w+|\.nv|\.triton|\.cache/torch/kernels)(/|$)"
)


def launch(options: Options) -> int:
    """Run the script with its writes held back, print the report, and give the exit status."""
    if SCRATCH_VARIABLE in os.environ:
        raise ExplorerError("This is already a script that `python -m explorer` runs.")
    flags = [flag for flag in sys.orig_argv[1 : -len(sys.argv)] if re.fullmatch(r"-(u|s|O+)", flag)]
    request = Request(
        command=options.command,
        python=[sys.executable, *flags],
        prefix=sys.prefix,
        gpu=options.gpu,
        is_dry=options.is_dry,
        wants_page=bool(options.page),
        names_ops=options.names_ops,
        folder=os.getcwd(),
        downloads=_hub_cache(),
        asker=os.getpid(),
    )
    scratch = make_scratch()
    try:
        request.send(scratch)
        if options.trace:
            Path(scratch, TRACE_FILE).write_bytes(pickle.dumps(options.trace))
        keeper = [sys.executable, os.path.join(STARTUP, "explorer_without_torch.py"), scratch]
        with _interrupting(scratch) as signals:
            status = subprocess.call(keeper, stdout=2 if options.wants_json else None, start_new_session=True)
        if signals:
            return _BY_SIGNAL + signals[0]
        if not Ending.is_in(scratch):
            raise ExplorerError(f"The process that runs the script ended with status {status}.")
        return _conclude(scratch, request.script, options)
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


def _conclude(scratch: str, script: str, options: Options) -> int:
    ending, name = Ending.read(scratch), Path(script).name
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
        status = _failed(name, -signal.SIGTERM if ending.status is None else ending.status, files)
        return ERROR if options.baseline and status == WORSE else status
    if found.figures is None:
        raise ExplorerError(" ".join([how, str(found.error), *files]))
    data = {"format": report.FORMAT, "script": script, "stopped": stopped, "recorded": found.recorded}
    data |= {"notes": found.notes, "held_back": held_back, "new_files": new_files}
    data |= {"page": found.page and str(options.page), **found.figures}
    verdict = options.baseline and Verdict(options.baseline, Costs.of(data))
    if options.wants_json:
        print(how, *files, file=sys.stderr)
        show(json.dumps(data | {"baseline": verdict.to_dict()} if verdict else data, indent=1))
    else:
        summary = report.paragraphs([f"{how} Recorded {found.recorded}.", *files, *found.notes])
        show(f"\n{found.lead}\n\n{summary}\n\n{found.details}")
    if verdict:
        show(f"\n{verdict.text(ops=options.names_ops)}", sys.stderr if options.wants_json else sys.stdout)
    if options.page and found.page:
        print(f"\nWrote {write_bytes(options.page, Path(found.page).read_bytes())}", file=sys.stderr)
    if found.error:
        raise ExplorerError(found.error)
    return WORSE if verdict and verdict.grown else 0


def show(text: str, stream: TextIO | None = None) -> None:
    """Print text, by default to stdout, even where its encoding lacks some characters or its reader has left."""
    stream = stream or sys.stdout
    try:
        print(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream, flush=True)
    except BrokenPipeError:  # as after `| head`. Python's own flush at exit must not fail either
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _failed(name: str, status: int, files: Sequence[str]) -> int:
    if status < 0:
        print(f"{name} was ended by a signal: {signal.strsignal(-status)}.", file=sys.stderr)
    if files:
        print(report.paragraphs(files), file=sys.stderr)
    return _BY_SIGNAL - status if status < 0 else status


def _as_shown(paths: Sequence[str]) -> list[str]:
    """Those in the working folder come first, and are relative to it."""
    return sorted(map(shortest_path, paths), key=os.path.isabs)
