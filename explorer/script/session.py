"""Watches one process of the script's for a step, and sends the command what it finds."""

from __future__ import annotations

import atexit
import functools
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch

from explorer.cost.calibration import DEFAULT_CARD, calibration_for
from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.script import report
from explorer.script.exchange import SCRATCH_VARIABLE, Finding, Request, Stop
from explorer.script.joining import stop_with
from explorer.script.watch import FoundStep, Watch

_ON_THE_CPU = "The script ran with no GPU, so whatever it does only on CUDA, such as CUDA autocast, was not seen."


def card_for(gpu: str | None) -> Card | None:
    """The card to trace for, or None for the script's own."""
    return None if gpu is None and torch.cuda.is_available() else calibration_for(gpu or DEFAULT_CARD).card


@functools.cache
def current_session() -> Session:
    return Session(os.environ[SCRATCH_VARIABLE])


class Session:
    def __init__(self, scratch: str) -> None:
        self._scratch, self.request = scratch, Request.read(scratch)
        torch.compile = _without_inductor(torch.compile)
        # The card is looked up late: the script may yet choose its GPUs, or fork.
        self._watch = Watch(functools.partial(card_for, self.request.gpu), self._stop).__enter__()
        atexit.register(self.finish)

    def finish(self) -> None:
        """Record the model of a process that ends before it is stopped."""
        self.abandon()
        if self._watch.saw_a_model:
            Finding(**self._found(self._watch.model_step())).send(self._scratch)

    def abandon(self) -> None:
        atexit.unregister(self.finish)
        self._watch.__exit__()

    def _stop(self, step: FoundStep | ExplorerError) -> NoReturn:
        try:
            with ThreadPoolExecutor() as pool:  # a new thread is outside the script's autocast and grad modes
                found = pool.submit(self._found, step).result()
        except BaseException:
            found = {"error": traceback.format_exc()}
        stop_with(Stop(**found), self._scratch)

    def _found(self, step: FoundStep | ExplorerError) -> dict[str, Any]:
        if isinstance(step, ExplorerError):
            return {"error": str(step)}
        found: dict[str, Any] = {"recorded": step.what, "notes": list(step.notes)}
        if not torch.cuda.is_available():
            found["notes"].append(_ON_THE_CPU)
        try:
            plan = step.program.partition()
            found["figures"] = (report.as_data if self.request.wants_json else report.as_text)(plan, self.request.gpu)
            if self.request.wants_page:
                path = os.path.join(self._scratch, f"{os.getpid()}.html")
                found["page"] = str(plan.save_html(path, gpu=self.request.gpu))
        except ExplorerError as error:
            found["error"] = str(error)
        return found


def _without_inductor(compile_: Callable[..., Any]) -> Any:
    """A compiled model would take minutes to start, and would hide its graphs."""

    def compile_or_not(model: Any = None, **options: Any) -> Any:
        if options.get("backend", "inductor") != "inductor":  # as torch's own control flow ops ask
            return compile_(model, **options)
        return compile_or_not if model is None else model

    return compile_or_not
