"""Watches one process of the script's for a step, and sends the command what it finds."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import os
import pickle
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from explorer.capture.dry.run import DryRun
from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.capture.own_profiler import profiler_on_host
from explorer.collector import collector_paused
from explorer.cost.calibration import DEFAULT_CARD, target_named
from explorer.errors import ExplorerError
from explorer.graph.target import Target
from explorer.script.exchange import SCRATCH_VARIABLE, TRACE_FILE, Finding, Request, Stop
from explorer.script.found import FoundStep
from explorer.script.joining import stop_with
from explorer.script.own_dynamo import hide_dynamos_warnings
from explorer.script.report import Report
from explorer.script.watch import Watch
from explorer.torch_internals.dispatch import foreach_by_default

_DRY = "This was a dry run: nothing on the card was computed, so any loss that the script printed is a stand-in."
_NO_HUB_KERNELS = "transformers' kernels from the hub were turned off. A real run may use them, and be faster."
_ON_THE_HOST = "The script put nothing on the card. It ran on the CPU, and is priced as if it were on the card."


@functools.cache
def current_session() -> Session:
    return Session(os.environ[SCRATCH_VARIABLE])


class Session:
    def __init__(self, scratch: str) -> None:
        self._scratch, self.request = scratch, Request.read(scratch)
        self._changes = contextlib.ExitStack()  # they last as long as the process
        self._late_notes: list[str] = []
        if self.request.is_dry:
            self._changes.enter_context(DryRun(target_named(self.request.gpu or DEFAULT_CARD, is_dry=True)))
        self._changes.enter_context(OwnCompiles())
        self._changes.enter_context(profiler_on_host())
        self._changes.enter_context(foreach_by_default())  # as on the card that a script on the host is priced for
        hide_dynamos_warnings()
        self._watch = Watch(self._card, self._stop).__enter__()
        atexit.register(self.finish)

    def finish(self) -> None:
        """Report on a process that ends before it is stopped."""
        self.abandon()
        if self._watch.saw_a_model:
            Finding(**self._found(self._watch.last_finding())).send(self._scratch)

    def on_failure(self, cause: str) -> None:
        """A script that fails once it has shown enough, as on a check of its made-up loss, is still reported on."""
        if self._watch.has_enough:
            self._late_notes.append(f"After that step, the script ended with {cause}.")
            self._stop(self._watch.last_finding())
        self.abandon()

    def abandon(self) -> None:
        atexit.unregister(self.finish)
        self._watch.__exit__()

    def _card(self) -> Target | None:
        """The card to trace for, or None for the script's own."""
        if DryRun.current and DryRun.current.is_used:
            return DryRun.current.card
        return target_named(self.request.gpu or DEFAULT_CARD) if self.request.gpu or DryRun.current else None

    def _stop(self, step: FoundStep | ExplorerError) -> NoReturn:
        try:
            # A new thread is outside the script's autocast and grad modes.
            with ThreadPoolExecutor() as pool, collector_paused():
                found = pool.submit(self._found, step).result()
        except BaseException:
            found = {"error": traceback.format_exc()}
        stop_with(Stop(**found), self._scratch)

    def _found(self, step: FoundStep | ExplorerError) -> dict[str, Any]:
        if isinstance(step, ExplorerError):
            return {"error": str(step)}
        found: dict[str, Any] = {"recorded": step.what}
        try:
            report = Report(step, self.request.gpu, self.request.folder, ops=self.request.names_ops)
            found["notes"] = report.notes
            report.notes += self._late_notes
            if DryRun.current:
                report.notes.append(_DRY if DryRun.current.is_used else _ON_THE_HOST)
                if DryRun.current.is_used and "transformers" in sys.modules and importlib.util.find_spec("kernels"):
                    report.notes.append(_NO_HUB_KERNELS)
            try:
                self._add_trace(report)
            except ExplorerError as error:  # the prediction is still worth having
                found["error"] = str(error)
            found |= {"lead": report.lead(), "details": report.details(), "figures": report.as_data()}
            if self.request.wants_page:
                path = os.path.join(self._scratch, f"{os.getpid()}.html")
                found["page"] = str(report.plan.save_html(path, gpu=self.request.gpu))
        except ExplorerError as error:
            found["error"] = str(error)
        return found

    def _add_trace(self, report: Report) -> None:
        if (file := Path(self._scratch, TRACE_FILE)).exists():
            report.add_trace(pickle.loads(file.read_bytes()))
