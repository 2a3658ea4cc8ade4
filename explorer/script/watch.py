"""Watches a script run in eager until it has settled into its steps, and records the next."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from explorer.capture.call import autocast_state, autocasting
from explorer.capture.state.code import owner_of
from explorer.capture.state.holders import Owner
from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.graph.origin import Origin
from explorer.primitives.lowered import Subject
from explorer.program import Program
from explorer.script.loop import Loop, Stack
from explorer.script.model_call import ModelCall, is_torchs_own, traceable_forward
from explorer.step.step import Step

WARM_UP = 2  # steps. The first makes the optimizer's state, and the second shows how many passes a step takes
LAST_CHANCE = 5  # steps, after which the loop is not coming round again
PATIENCE = 60  # seconds of inference, in a script that looks as if it will train
NO_MODEL = (
    "No model ran: the script called no torch.nn.Module with parameters, and had no training loop. "
    "If it needs arguments to start, put them after its name."
)
_TRAINS = re.compile(r"\.backward\(|\boptim\b|Trainer\b|\.fit\(")


@dataclass(frozen=True)
class FoundStep:
    program: Program
    what: str  # a phrase
    notes: tuple[str, ...] = ()


class Watch:
    """While it is entered, it may call `stop` from inside the script, with a step or with why there is none."""

    def __init__(self, card: Callable[[], Card | None], stop: Callable[[FoundStep | ExplorerError], NoReturn]) -> None:
        self._card, self._stop = card, stop
        self._hooks = contextlib.ExitStack()
        self._owner = os.getpid(), threading.main_thread().ident
        os.register_at_fork(after_in_child=self._on_fork)
        self._call: ModelCall | None = None
        self._torch_modules: dict[nn.Module, Origin] = {}  # those that the script calls itself, and where
        self._in_model = self._has_optimizer = False
        self._optimizer: torch.optim.Optimizer | None = None  # the first to step
        self._backward: Stack | None = None
        self._first_inference: float | None = None
        self._counts: Counter[str] = Counter()  # of each kind of step
        self._kind = ""  # that which the loop was found by
        self._loop: Loop | None = None
        self._passes = self._passes_in_step = 0
        self._notes: list[str] = []

    def __enter__(self) -> Watch:
        self._wrap(nn.Module, "__call__", self._on_module)
        self._wrap(torch.autograd, "backward", self._on_backward)
        self._wrap(torch.autograd, "grad", self._on_backward)
        self._wrap(torch.optim.Optimizer, "__init__", self._on_optimizer)
        self._hooks.callback(register_optimizer_step_post_hook(self._on_update).remove)
        return self

    def __exit__(self, *_error: object) -> None:
        self._hooks.close()

    @property
    def saw_a_model(self) -> bool:
        return self._is_script() and bool(self._call or self._notes)

    def model_step(self) -> FoundStep | ExplorerError:
        """Calls the model again, as the script last did."""
        self._hooks.close()
        if not self._call:
            return ExplorerError(" ".join(self._notes) or NO_MODEL)
        trains = self._backward is not None and self._call.rank[0]
        optimizer = self._optimizer if trains else None
        parts = ", with its backward pass" * trains + " and the optimizer's update" * bool(optimizer)
        note = (
            "No loop of the script's own was recorded, so what it does around the model, such as a loss, is left out."
        )
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(trains), autocasting(self._call.autocast):
                program = self._recorded(self._call.step(trains, optimizer), {})
        except Exception as error:
            return ExplorerError(f"The script's model could not be recorded. {_described(error)}")
        return FoundStep(program, f"one call of {type(self._call.model).__name__}{parts}", (*self._notes, note))

    def _wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, args, kwargs) if self._is_script() else original(*args, **kwargs)

        self._hooks.enter_context(mock.patch.object(owner, name, wrapper))

    def _is_script(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident()) and get_worker_info() is None

    def _on_fork(self) -> None:
        """The steps may be the child's to take, unless the parent has begun them."""
        if not self._counts:
            self._owner = os.getpid(), threading.get_ident()

    def _on_optimizer(self, original: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def _on_module(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._in_model and is_torchs_own(args[0]) and (caller := _users_line()):
            self._torch_modules.setdefault(args[0], caller)
        if self._in_model or not (size := sum(each.numel() for each in args[0].parameters() if not is_lazy(each))):
            return original(*args, **kwargs)
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in args[0].parameters())
        call = ModelCall(args[0], args[1:], kwargs, autocast_state(), (trains, size))
        self._in_model = True
        try:
            output = original(*args, **kwargs)
        finally:
            self._in_model = False
        if not self._call or call.rank >= self._call.rank:
            self._call = call
            if self._backward is None and self._is_only_inference():
                self._on_step("inference", _stack())
        return output

    def _is_only_inference(self) -> bool:
        """An evaluation may come before the training."""
        self._first_inference = self._first_inference or time.monotonic()
        if not (self._has_optimizer or self._mentions_training):
            return True
        if time.monotonic() - self._first_inference < PATIENCE:
            return False
        self._notes = [f"The script looks as if it trains, but ran no backward pass in {PATIENCE} s of inference."]
        return True

    @functools.cached_property
    def _mentions_training(self) -> bool:
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        own = (file for name, file in files.items() if file and owner_of(name, file) is Owner.USER)
        return any(_TRAINS.search(line) for file in own if file.endswith(".py") for line in linecache.getlines(file))

    def _on_backward(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = original(*args, **kwargs)
        if not self._in_model:
            self._backward = _stack()
            if not self._has_optimizer:  # the script updates its weights by hand
                self._on_step("backward", self._backward)
        return result

    def _on_update(self, optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
        if self._is_script() and self._backward is not None:
            self._optimizer = self._optimizer or optimizer
            if optimizer is self._optimizer:
                self._on_step("update", self._backward)

    def _on_step(self, kind: str, start: Stack) -> None:
        self._counts[kind] += 1
        count, now = self._counts[kind], _stack()
        if count == 1 and kind != self._kind:
            self._kind, self._loop = kind, Loop.around(start, now)
            self._follow(now)
        self._passes, self._passes_in_step = 0, self._passes
        if count >= (LAST_CHANCE if self._loop else WARM_UP):
            self._stop(self.model_step())

    def _follow(self, stack: Stack) -> None:
        if loop := self._loop:
            self._hooks.callback(sys.settrace, sys.gettrace())
            sys.settrace(lambda frame, *_: loop.tracer(self._on_pass) if frame.f_code is loop.code else None)
            frame = next(frame for frame in stack if frame.f_code is loop.code)
            frame.f_trace = loop.tracer(self._on_pass, frame.f_lineno)

    def _on_pass(self, frame: FrameType) -> None:
        self._passes += 1
        loop = self._loop
        is_due = self._counts[self._kind] >= WARM_UP and self._passes >= self._passes_in_step
        if is_due and loop and frame.f_code is loop.code and loop.holds(frame.f_lineno):
            self._hooks.close()
            sys.call_tracing(self._record_pass, (loop, frame))  # or capture's own profile function would be off

    def _record_pass(self, loop: Loop, frame: FrameType) -> None:
        """The script ends after this pass, so a copy of the body can take its place."""
        before, notes = dict(frame.f_globals), list(self._notes)
        if self._passes_in_step > 1 and self._kind == "update":
            notes.append(
                f"Gradients accumulate over {self._passes_in_step} passes. The figures are for the "
                "last of them, with the optimizer's update."
            )
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._kind != "inference"):
                program = self._recorded(*loop.body(frame))
        except (Exception, SystemExit) as error:
            # The script runs the pass itself. If the fault is its own, it fails there in its own way.
            frame.f_globals.update(before)
            self._loop, self._counts[self._kind] = None, 0
            self._notes.append(f"A pass of the loop at {loop} could not be recorded. {_described(error)}")
            self.__enter__()
        else:
            kind = "inference" if self._kind == "inference" else "training"
            self._stop(FoundStep(program, f"one pass of the {kind} loop at {loop}", tuple(notes)))

    def _recorded(self, fn: Callable[..., Any], kwargs: dict[str, Any]) -> Program:
        subject = Subject(fn, (), kwargs, card=self._card())
        with contextlib.ExitStack() as undo:
            for module, caller in self._torch_modules.items():
                undo.enter_context(mock.patch.object(module, "forward", traceable_forward(module, caller)))
            step = Step.record(subject)
        return Program(step)


def _stack() -> Stack:
    return dict(traceback.walk_stack(sys._getframe(1)))


def _users_line() -> Origin | None:
    """That which called a module, unless a library did."""
    frame = sys._getframe(3)
    is_users = owner_of(frame.f_globals.get("__name__"), frame.f_code.co_filename) is Owner.USER
    return Origin.at(frame.f_code.co_filename, frame.f_lineno) if is_users else None


def _described(error: BaseException) -> str:
    return str(error) if isinstance(error, ExplorerError) else f"{type(error).__name__}: {error}"
