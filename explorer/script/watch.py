"""Watches a script run until it has settled into its steps, and records the next.

The first step makes the optimizer's state. The second is heard with no Dynamo, and gives eager's figures. The third
is recorded. More are watched only while the script recompiles, or its shapes vary.
"""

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
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from explorer.capture.call import autocast_state, autocasting, callable_name
from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.capture.state.code import owner_of
from explorer.capture.state.holders import Owner
from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.graph.origin import Origin
from explorer.primitives.lowered import Subject
from explorer.script.found import FoundStep, History, Seen
from explorer.script.loop import Loop, Stack
from explorer.script.model_call import ModelCall, is_torchs_own, traceable_forward
from explorer.script.window import AS_WRITTEN, MODELS, NOTHING, Window
from explorer.step.step import Step
from explorer.torch_internals.dispatch import backward_pass_number
from explorer.torch_internals.dynamo import never_compile, uncompiled

RECORDED = 3  # the number of the step
MOST_STEPS, MOST_SECONDS = 12, 30  # how long to go on watching after that
PATIENCE = 60  # seconds of inference, in a script that looks as if it will train
NO_MODEL = (
    "No model ran: the script called no torch.nn.Module with parameters, and had no training loop. "
    "If it needs arguments to start, put them after its name."
)
_TRAINS = re.compile(r"\.backward\(|\boptim\b|Trainer\b|\.fit\(")
_MODULE_CALL = nn.Module.__call__


class Watch:
    """While it is entered, it may call `stop` from inside the script, with a step or with why there is none."""

    def __init__(self, card: Callable[[], Card | None], stop: Callable[[FoundStep | ExplorerError], NoReturn]) -> None:
        self._card, self._stop = card, stop
        self._hooks = contextlib.ExitStack()
        self._owner = os.getpid(), threading.main_thread().ident
        os.register_at_fork(after_in_child=self._on_fork)
        self._call: ModelCall | None = None
        self._torch_modules: dict[nn.Module, Origin] = {}  # those that the script calls itself, and where
        self._running: Callable[..., Any] | None = None  # the model or compiled function that is being called
        self._is_watching = self._has_optimizer = self._calls_compiled = False
        self._optimizer: torch.optim.Optimizer | None = None  # the first to step
        self._backward: Stack | None = None
        self._first_inference: float | None = None
        self._kind = ""  # of step: "update", "backward" or "inference"
        self._history = History()
        self._loop: Loop | None = None
        self._passes = self._passes_in_step = self._recompiles = 0
        self._recorded: Seen | None = None
        self._deadline = 0.0
        self._notes: list[str] = []

    def __enter__(self) -> Watch:
        self._wrap(nn.Module, "__call__", self._on_module)
        self._wrap(torch.autograd, "backward", self._on_backward)
        self._wrap(torch.autograd, "grad", self._on_backward)
        self._wrap(torch.optim.Optimizer, "__init__", self._on_optimizer)
        self._wrap(torch, "compile", self._on_compile)
        self._hooks.callback(register_optimizer_step_post_hook(torch.compiler.disable(self._on_update)).remove)
        self._hooks.callback(self._close_window)
        self._hooks.enter_context(mock.patch.object(self, "_is_watching", True))
        return self

    def __exit__(self, *_error: object) -> None:
        self._hooks.close()

    @property
    def saw_a_model(self) -> bool:
        return self._is_script() and bool(self._call or self._notes or self._recorded)

    def last_finding(self) -> FoundStep | ExplorerError:
        """The step that was recorded, or else one more call of the model, as the script last called it."""
        self._hooks.close()
        if self._recorded and self._recorded.window:
            return self._history.found(self._recorded.window.step(), self._whole_step(), self._notes, self._recorded)
        if not self._call:
            return ExplorerError(" ".join(self._notes) or NO_MODEL)
        trains = self._backward is not None and self._call.rank[0]
        optimizer = self._optimizer if trains else None
        what = f"one call of {callable_name(uncompiled(self._call.model))}"
        if trains:
            what += ", with its backward pass"
        if optimizer:
            what += " and the optimizer's update"
        note = "The script ended before its third step, so what it does around the model, such as a loss, is left out."
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(trains), autocasting(self._call.autocast):
                step = self._record(self._call.step(trains, optimizer), {})
        except Exception as error:
            return ExplorerError(f"The script's model could not be recorded. {_described(error)}")
        return self._history.found(step, what, [*self._notes, note], Seen())

    def _wrap(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, args, kwargs) if self._is_script() else original(*args, **kwargs)

        never_compile(wrapper)
        self._hooks.enter_context(mock.patch.object(owner, name, wrapper))

    def _is_script(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident()) and get_worker_info() is None

    def _on_fork(self) -> None:
        """The steps may be the child's to take, unless the parent has begun them."""
        if not self._kind:
            self._owner = os.getpid(), threading.get_ident()

    def _on_optimizer(self, original: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def _on_compile(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A compiled function counts as a model, since Dynamo must not meet our hook on the modules that it calls."""
        with _modules_unwatched():
            compiled = original(*args, **kwargs)
        if not args or isinstance(compiled, nn.Module) or kwargs.get("backend", "inductor") != "inductor":
            return compiled

        @functools.wraps(compiled)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not (self._is_watching and self._is_script()):
                return compiled(*args, **kwargs)
            self._calls_compiled = True
            if self._running:
                return compiled(*args, **kwargs)
            rank = self._call.rank if self._call else (torch.is_grad_enabled(), 1)
            return self._on_model(ModelCall(compiled, args, kwargs, autocast_state(), rank))

        return watched

    def _on_module(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = args[0]
        if is_torchs_own(module) and (caller := _users_line()):
            self._torch_modules.setdefault(module, caller)
        if not (size := sum(each.numel() for each in module.parameters() if not is_lazy(each))):
            return original(*args, **kwargs)
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())
        return self._on_model(ModelCall(module, args[1:], kwargs, autocast_state(), (trains, size)))

    def _on_model(self, call: ModelCall) -> Any:
        is_main = not self._call or call.rank >= self._call.rank
        infers = self._backward is None and self._is_only_inference()
        seen = self._history.steps[-1]
        if infers and not (self._kind or seen.window):  # it may be a prefill, which does not come again
            seen.window = Window(call.model, self._card(), AS_WRITTEN)
        if is_main:
            self._call = call
            seen.note_call(call.args, call.kwargs)
        self._running = call.model
        try:
            with _modules_unwatched():
                output = self._called(call, seen.window)
        finally:
            self._running = None
        if is_main and infers and self._backward is None:
            self._on_step("inference", _stack())
        return output

    def _called(self, call: ModelCall, window: Window | None) -> Any:
        model = functools.partial(_MODULE_CALL, call.model) if isinstance(call.model, nn.Module) else call.model
        if not (window and window.compiles == MODELS):
            return model(*call.args, **call.kwargs)
        with self._torch_modules_traceable():
            return window.call(call.model, call.args, call.kwargs)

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

    @torch.compiler.disable
    def _on_backward(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _modules_unwatched():  # a checkpoint calls them again
            result = original(*args, **kwargs)
        if not isinstance(self._running, nn.Module) and backward_pass_number() < 0:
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
        """A step has ended, and the next one starts."""
        self._close_window()
        if kind != self._kind:
            self._history.steps, self._recorded = self._history.steps[-1:] if not self._kind else [Seen()], None
            self._kind, self._loop = kind, Loop.around(start, now := _stack())
            self._follow(now)
        self._history.steps.append(seen := Seen())
        self._passes, self._passes_in_step = 0, self._passes
        number = len(self._history.steps)
        if number == RECORDED + 1:
            self._recorded, self._deadline = self._history.steps[-2], time.monotonic() + MOST_SECONDS
        if self._recorded and self._recorded.window and not self._has_more_to_show():
            self._stop(self.last_finding())
        if number == RECORDED and self._can_record_a_pass():
            return
        if self._recorded and not self._recorded.window:  # the loop did not come round again
            self._history.steps[RECORDED - 1 :], self._recorded, self._loop = [seen], None, None
            number = RECORDED
        compiles = NOTHING if number < RECORDED else AS_WRITTEN if self._compiles or number > RECORDED else MODELS
        if number > RECORDED and self._compiles:
            return  # each of its graphs would be captured again
        seen.window = Window(uncompiled(self._call.model) if self._call else _stack, self._card(), compiles)

    @property
    def _compiles(self) -> bool:
        return self._calls_compiled or bool(OwnCompiles.current and OwnCompiles.current.options)

    def _has_more_to_show(self) -> bool:
        own = OwnCompiles.current
        before, self._recompiles = self._recompiles, own.recompiles.count if own else 0
        has_given_up = own and any(each.reaches_limit for each in own.recompiles.in_order())
        is_changing = self._history.shapes_vary or (self._recompiles > before and not has_given_up)
        return is_changing and len(self._history.steps) <= MOST_STEPS and time.monotonic() < self._deadline

    def _can_record_a_pass(self) -> bool:
        """Then the loop's own lines go through Dynamo too. The script cannot go on afterwards."""
        return bool(self._loop) and self._passes_in_step == 1 and not (self._compiles or self._history.shapes_vary)

    def _whole_step(self) -> str:
        kind = "inference" if self._kind == "inference" else "training"
        what = f"one step of the {kind} loop" + (f" at {self._loop}" if self._loop else "")
        if self._passes_in_step > 1 and self._kind == "update":
            return f"{what}, whose gradients accumulate over {self._passes_in_step} passes"
        return f"{what}, from one optimizer's update to the next" if self._kind == "update" else what

    def _close_window(self) -> None:
        if window := self._history.steps[-1].window:
            window.close()

    def _follow(self, stack: Stack) -> None:
        if loop := self._loop:
            self._hooks.callback(sys.settrace, sys.gettrace())
            sys.settrace(lambda frame, *_: loop.tracer(self._on_pass) if frame.f_code is loop.code else None)
            frame = next(frame for frame in stack if frame.f_code is loop.code)
            frame.f_trace = loop.tracer(self._on_pass, frame.f_lineno)

    def _on_pass(self, frame: FrameType) -> None:
        self._passes += 1
        loop, steps = self._loop, self._history.steps
        is_due = len(steps) == RECORDED and not steps[-1].window
        if is_due and loop and frame.f_code is loop.code and loop.holds(frame.f_lineno):
            self._hooks.close()
            sys.call_tracing(self._record_pass, (loop, frame))  # or capture's own profile function would be off

    def _record_pass(self, loop: Loop, frame: FrameType) -> None:
        """The script ends after this pass, so a copy of the body can take its place."""
        before = dict(frame.f_globals)
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._kind != "inference"):
                step = self._record(*loop.body(frame))
        except (Exception, SystemExit):
            # The script runs the pass itself. If the fault is its own, it fails there in its own way.
            frame.f_globals.update(before)
            self._loop = None
            self.__enter__()
        else:
            kind = "inference" if self._kind == "inference" else "training"
            self._stop(self._history.found(step, f"one pass of the {kind} loop at {loop}", self._notes, None))

    def _record(self, fn: Callable[..., Any], kwargs: dict[str, Any]) -> Step:
        with self._torch_modules_traceable():
            return Step.record(Subject(fn, (), kwargs, card=self._card()))

    @contextlib.contextmanager
    def _torch_modules_traceable(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module, caller in self._torch_modules.items():
                undo.enter_context(mock.patch.object(module, "forward", traceable_forward(module, caller)))
            yield


def _modules_unwatched() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(nn.Module, "__call__", _MODULE_CALL)


def _stack() -> Stack:
    return dict(traceback.walk_stack(sys._getframe(1)))


def _users_line() -> Origin | None:
    """That which called a module, unless a library did."""
    frame = sys._getframe(3)
    is_users = owner_of(frame.f_globals.get("__name__"), frame.f_code.co_filename) is Owner.USER
    return Origin.at(frame.f_code.co_filename, frame.f_lineno) if is_users else None


def _described(error: BaseException) -> str:
    return str(error) if isinstance(error, ExplorerError) else f"{type(error).__name__}: {error}"
