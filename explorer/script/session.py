"""Runs the script as `python` would, and ends the process with the report."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import torch

from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.script import report
from explorer.script.originals import Originals
from explorer.script.watch import Step, Watch
from explorer.wording import listed

_OURS = str(Path(__file__).parents[1]) + os.sep
_ON_THE_CPU = "The script ran with no GPU, so whatever it does only on CUDA, such as CUDA autocast, was not seen."


class Session:
    """`gpu` is as typed, and `card` is the one to trace for."""

    def __init__(
        self, command: Sequence[str], page: Path | None, gpu: str | None, card: Card | None, json: bool
    ) -> None:
        self._command, self._page, self._gpu, self._card, self._json = command, page, gpu, card, json
        self._name = Path(command[0]).name
        self._out = os.fdopen(os.dup(1), "w", errors="backslashreplace")  # the script may replace sys.stdout
        self._originals = Originals()

    def run(self) -> int:
        script = os.path.abspath(self._command[0])
        sys.argv = list(self._command)
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(script))]
        torch.compile = _without_inductor(torch.compile)
        if self._json:
            os.dup2(2, 1)
        watch = Watch(self._card, self._stop)
        try:
            with watch:
                runpy.run_path(script, run_name="__main__")
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise
        except (Exception, KeyboardInterrupt) as error:
            _print_as_python_would(error)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        finally:
            self._originals.forget()
        return self._report(watch.model_step(), stopped=False, restored=())

    def _stop(self, step: Step | ExplorerError) -> NoReturn:
        """An exception would run the script's handlers, `finally` blocks and exit functions, which save checkpoints."""
        status = 1
        try:
            for child in multiprocessing.active_children():
                child.terminate()
            restored = self._originals.put_back()
            with ThreadPoolExecutor() as pool:  # a new thread is outside the script's autocast and grad modes
                status = pool.submit(self._report, step, stopped=True, restored=restored).result()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _report(self, step: Step | ExplorerError, *, stopped: bool, restored: Sequence[Path]) -> int:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(AttributeError, ValueError, OSError):  # the script's own, or closed
                stream.flush()  # type: ignore[union-attr]
        ending = f"Stopped {self._name} after a few steps." if stopped else f"{self._name} ran to its end."
        put_back = [f"Put back what it had overwritten or deleted: {listed(list(map(str, restored)))}."] * bool(
            restored
        )
        try:
            if isinstance(step, ExplorerError):
                raise ExplorerError(" ".join([ending, *put_back, str(step)]))
            plan = step.program.partition()
            notes = [*step.notes, *[_ON_THE_CPU] * (not torch.cuda.is_available())]
            if self._json:
                facts = {"script": self._command[0], "stopped": stopped, "recorded": step.what, "notes": notes}
                facts |= {"restored": list(map(str, restored)), "page": self._page and str(self._page)}
                text = report.as_json(plan, self._gpu, **facts)
                print(ending, *put_back, file=sys.__stderr__, flush=True)
            else:
                text = "\n" + report.as_text(plan, self._gpu, [f"{ending} Recorded {step.what}.", *put_back, *notes])
            print(text, file=self._out, flush=True)
            if self._page:
                print(f"\nWrote {plan.save_html(self._page)}", file=sys.__stderr__, flush=True)
        except ExplorerError as error:
            print(f"error: {error}", file=sys.__stderr__, flush=True)
            return 2
        return 0


def _without_inductor(compile_: Callable[..., Any]) -> Any:
    """A compiled model would take minutes to start, and would hide its graphs."""

    def compile_or_not(model: Any = None, **options: Any) -> Any:
        if options.get("backend", "inductor") != "inductor":  # as torch's own control flow ops ask
            return compile_(model, **options)
        return compile_or_not if model is None else model

    return compile_or_not


def _print_as_python_would(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith((_OURS, "<frozen runpy>"))]
    print("".join(shown.format()), end="", file=sys.stderr)
