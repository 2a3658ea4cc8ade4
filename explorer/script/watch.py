"""Finds where a script's steps begin and end, and records one once the script has settled into them.

The first step makes the optimizer's state. Of the next two, one is heard with no Dynamo and gives eager's figures, and
the other is recorded. More are watched only if the script compiles, or its shapes vary.

In a loop of the user's own, a step starts with a pass. In a library's it starts at an update, or at a model's call.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

import torch

from explorer.capture.call import autocasting, callable_name
from explorer.capture.dry.run import DryRun
from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.collector import collector_paused
from explorer.errors import ExplorerError
from explorer.graph.cards import Card
from explorer.graph.origin import Origin
from explorer.primitives.lowered import Subject
from explorer.script.following import Following
from explorer.script.found import FoundStep, History, Seen
from explorer.script.hooks import Hooks
from explorer.script.loading import LineClock, Loaders
from explorer.script.loop import Loop
from explorer.script.model_call import ModelCall
from explorer.script.own_dynamo import distributions_unchecked
from explorer.script.patience import RAN_OUT, Patience
from explorer.script.repeats import Repeats
from explorer.script.stack import Stack, stack_now, users_line
from explorer.script.warm_up import WARMS_UP, capture_ahead
from explorer.script.window import AS_WRITTEN, MODELS, NOTHING, Window
from explorer.step.step import Step
from explorer.step.usage import Usage
from explorer.torch_internals.dynamo import uncompiled

NEEDED_STEPS, MOST_STEPS = 3, 12
SECONDS_IF_CHANGING, SECONDS_IF_COMPILED = 30, 5  # how long to go on watching after the steps that are needed
MOST_UPDATES = 4  # in one step. With more, we are not being told where its passes start
NO_MODEL = (
    "No model ran: the script called no torch.nn.Module with parameters, and had no training loop. "
    "If it needs arguments to start, put them after its name."
)
_ENDED_EARLY = "The script ended before a whole step was recorded, so what it does around the model is left out."
_LBFGS = "LBFGS stops early on a stand-in loss. In a real step it may call its closure up to {most} times."
# What tells that a step has done its work.
_UPDATE, _BACKWARD, _INFERENCE = "an optimizer's update", "a backward pass", "a model's call"


class Watch:
    """While it is entered, it may call `stop` from inside the script, with a step or with why there is none."""

    def __init__(self, card: Callable[[], Card | None], stop: Callable[[FoundStep | ExplorerError], NoReturn]) -> None:
        self._card, self._stop = card, stop
        self._hooks, self._repeats, self._patience, self._history = Hooks(self), Repeats(), Patience(), History()
        self._call: ModelCall | None = None  # the latest of the main model
        self._call_line: Origin | None = None
        self._capture_line: Origin | None = None  # of a CUDA graph that these steps warm up for
        self._optimizer: torch.optim.Optimizer | None = None  # the first to step
        self._backward: Stack | None = None  # where the latest was called
        self._kind = self._place = ""
        self._following: Following | None = None
        self._updates = 0  # in this step, which ends at the first chance once there is one
        self._is_between_steps = self._is_lost = False
        self._may_record_a_pass = True
        self._settled_at = 0.0
        self._loaders, self._clock, self._changes = Loaders(), LineClock(), contextlib.ExitStack()
        self._is_before_model = False  # in a pass of the loop
        self._library = ""

    def __enter__(self) -> Watch:
        self._hooks.start()
        self._changes.enter_context(self._loaders.watching())
        return self

    def __exit__(self, *_error: object) -> None:
        self._follow(None)
        self._history.current.close()
        self._hooks.stop()
        self._changes.close()

    @property
    def saw_a_model(self) -> bool:
        return self._hooks.is_script() and bool(self._call or self._history.recorded)

    @property
    def has_enough(self) -> bool:
        return self._hooks.is_script() and len(self._history.steps) >= NEEDED_STEPS

    def last_finding(self) -> FoundStep | ExplorerError:
        """The step that was recorded, or else one more call of the model, as the script last called it."""
        self.__exit__()
        if (seen := self._history.recorded) and seen.window:
            return self._found(seen.window.step(), f"one step of {self._place}", seen)
        if not self._call:
            return ExplorerError(NO_MODEL)
        trains = self._backward is not None and self._call.trains
        optimizer = self._optimizer if trains else None
        what = f"one call of {callable_name(uncompiled(self._call.model))}"
        if trains:
            what += ", with its backward pass"
        if optimizer:
            what += " and the optimizer's update"
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(trains), autocasting(self._call.autocast):
                step = self._record(self._call.step(trains, optimizer), {})
        except Exception as error:
            cause = error if isinstance(error, ExplorerError) else f"{type(error).__name__}: {error}"
            return ExplorerError(f"The script's model could not be recorded. {cause}")
        return History().found(step, what, [*self._notes(), _ENDED_EARLY], None, self._usage())

    def on_model(self, call: ModelCall) -> Any:
        self._end_loading()
        self._stop_if_done()
        if self._backward is None and not self._patience.expects_training(has_optimizer=self._hooks.has_optimizer):
            self._on_inference(call)
        elif call.trains and not (self._kind or self._history.current.window or Loop.is_any_in(stack_now())):
            self._open(self._tracing, call.model, is_recorded=True)  # with no loop, this may be the only step
        if not self._call:
            self._capture_line = capture_ahead(stack_now())
        if not self._call or call.is_of(self._call) or call.rank > self._call.rank:
            self._call, self._call_line = call, users_line(stack_now())
        seen, skipped = self._history.current, self._repeats.skipped
        seen.note_call(call, is_main=call is self._call)
        if self._hooks.calls_inductor and self._history.steps and seen.window and seen.window.compiles == MODELS:
            seen.is_recorded = False  # it was opened for a script that does not compile
        listener = seen.window.listener if seen.window else None
        with self._untraced():
            output = self._repeats.call(call, listener, functools.partial(self._run, call))
        seen.skipped += self._repeats.skipped - skipped
        if call is self._call:
            self._call = call.released()
        if self._updates and not self._following:  # the update was inside a compiled function
            self._next_step()
        return output

    def on_backward(self, run: Callable[[], Any], roots: Any) -> Any:
        self._end_loading()
        with self._untraced():
            result = self._repeats.backward(run, roots)
        self._backward = stack_now()
        self._library = _library_in(self._backward)
        self._history.current.note_backward(self._backward)
        if not self._hooks.has_optimizer:  # the script updates its weights by hand
            self._on_training(_BACKWARD, self._backward)
        return result

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._repeats.forget()
        if self._backward is not None:
            self._history.current.note_update(optimizer, users_line(stack_now()))
            self._optimizer = self._optimizer or optimizer
            if optimizer is self._optimizer:
                self._on_training(_UPDATE, self._backward)

    def _run(self, call: ModelCall) -> Any:
        window = self._history.current.window
        if not (window and window.compiles == MODELS):
            return call.model(*call.args, **call.kwargs)
        with self._hooks.torch_modules_traceable():
            return window.call(call.model, call.args, call.kwargs)

    def _on_training(self, kind: str, backward: Stack) -> None:
        self._updates += 1
        has_got_lost = self._updates > MOST_UPDATES and kind == _UPDATE
        self._is_lost |= has_got_lost
        if kind != self._kind or has_got_lost or (self._following and not self._following.is_inside):
            loop = None if self._is_lost else Loop.around(backward, stack_now())
            self._start(kind, loop)
            self._place = f"the training loop at {loop}" if loop else f"training{_under(stack_now())}"
            if not loop and kind == _UPDATE:
                self._place += ", from one optimizer's update to the next"
            if loop and loop == Loop.around(backward, backward):  # or else one pass holds all of its backward passes
                self._history.current.passes = self._history.current.accumulated
            self._updates = 1
        if not self._following and (self._is_lost or not self._hooks.running):
            self._next_step()

    def _on_inference(self, call: ModelCall) -> None:
        now, main, following = stack_now(), self._call, self._following
        loop, self._library = Loop.around(now, now), _library_in(now)
        # What looked like steps were parts of one, if a new model outranks their own or takes its place.
        takes_over = main is not None and (call.rank >= main.rank or not self._history.current.main)
        is_new = takes_over and bool(self._history.steps) and not self._history.has_seen(call)
        is_again = main is not None and call.is_of(main)
        if not self._kind or is_new:
            self._start(_INFERENCE, None if is_new else loop)
            self._call = call if is_new else main
            self._open(AS_WRITTEN, call.model, is_recorded=False)  # it may be a prefill, which does not come again
        elif is_again and not (following and following.is_inside and following.loop == loop):
            self._follow(None)
            if not self._is_between_steps:
                self._end_step()
            self._begin_step()
        if self._following:
            self._updates, self._place = 1, f"the inference loop at {self._following.loop}"
        elif is_again:
            self._place = (
                f"inference{_under(now)}, from one call of {callable_name(uncompiled(call.model))} to the next"
            )

    def _start(self, kind: str, loop: Loop | None) -> None:
        """Take the step that is running for the first."""
        if self._kind == kind != _INFERENCE and self.has_enough:  # another loop has taken over
            self._stop(self.last_finding())
        if self._kind or kind == _INFERENCE:
            self._history.current.close()
            self._history = History()
        self._kind, self._updates, self._is_between_steps = kind, 0, False
        self._hooks.note_step()
        self._follow(loop)

    def _follow(self, loop: Loop | None) -> None:
        if self._following:
            self._following.close()
        self._following = Following(loop, self._on_pass, self._on_leaving, self._on_line, self._clock) if loop else None

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        return self._following.paused() if self._following else contextlib.nullcontext()

    def _on_pass(self, frame: FrameType) -> None:
        if self._updates:
            self._end_step()
        if self._is_between_steps:
            if self._following and self._can_record_a_pass():
                self._record_pass(self._following.loop, frame)
            self._begin_step()
        self._history.current.passes += 1

    def _on_line(self, frame: FrameType) -> None:
        self._is_before_model |= self._following is not None and frame.f_lineno == self._following.loop.node.lineno
        window = self._history.current.window
        if self._is_before_model:
            self._clock.start(Origin.at(frame.f_code.co_filename, frame.f_lineno), window.listener if window else None)

    def _end_loading(self) -> None:
        self._clock.stop()
        self._is_before_model = False

    def _on_leaving(self, frame: FrameType, has_failed: bool) -> None:
        """If the loop ends before it has shown enough, its body is run again."""
        if self._updates and not has_failed:
            self._end_step()
        elif has_failed or self._history.current.is_empty:
            self._drop_step()
        if has_failed or not (self._following and self._is_between_steps and self._history.steps[-1].passes <= 1):
            return
        with contextlib.suppress(Exception, SystemExit):  # a schedule may refuse a step more
            body, variables = self._following.loop.body(frame)
            while self._is_between_steps and not self.has_enough:
                self._on_pass(frame)
                body(**variables)
                if self._updates:
                    self._end_step()
        self._drop_step()

    def _next_step(self) -> None:
        self._end_step()
        self._begin_step()

    def _end_step(self) -> None:
        self._history.current.note_optimizers(self._hooks.made_optimizers)
        self._history.end_step()
        self._repeats.forget()
        self._updates, self._is_between_steps = 0, True
        if len(self._history.steps) == NEEDED_STEPS:
            self._settled_at = time.monotonic()
        self._stop_if_done()

    def _drop_step(self) -> None:
        self._history.drop_step()
        self._repeats.forget()
        self._updates, self._is_between_steps = 0, bool(self._history.steps)

    def _begin_step(self) -> None:
        """The recorded step comes first, in case the script ends, unless the last one may be a pass of the loop."""
        self._history.drop_step()
        self._is_between_steps = False
        steps, model = self._history.steps, self._call.model if self._call else stack_now
        is_last = len(steps) == NEEDED_STEPS - 1
        if len(steps) >= NEEDED_STEPS:
            if not self._compiles:  # or it could not recompile
                self._open(NOTHING, model, is_recorded=False)
        elif (not steps[-1].is_recorded) if is_last else not self._is_one_pass:
            self._open(self._tracing, model, is_recorded=True)
        else:
            self._open(NOTHING, model, is_recorded=False)

    def _open(self, compiles: str, model: Callable[..., Any], *, is_recorded: bool) -> None:
        seen = self._history.current
        seen.window, seen.is_recorded = Window(uncompiled(model), self._card(), compiles), is_recorded

    @property
    def _compiles(self) -> bool:
        own = OwnCompiles.current
        return self._hooks.calls_inductor or bool(own and own.options is not None)

    @property
    def _tracing(self) -> str:
        return AS_WRITTEN if self._compiles else MODELS

    @property
    def _is_one_pass(self) -> bool:
        """Whether the last step was one pass of the user's loop, with all of it run and none compiled."""
        last = self._history.steps[-1]
        # What the first step skipped may have come before the loop, as an evaluation or a rollout does.
        skips = last.skipped and (len(self._history.steps) > 1 or last.accumulated > 1)
        is_whole = last.passes <= 1 and not (skips or any(seen.is_partial for seen in self._history.steps))
        # Dynamo is kept from an optimizer's update, and so would be from a closure's calls of the model.
        return bool(self._following) and is_whole and not (self._compiles or self._hooks.has_closure)

    def _can_record_a_pass(self) -> bool:
        """Then the loop's own lines go through Dynamo too. The script cannot go on afterwards."""
        history = self._history
        is_due = len(history.steps) == NEEDED_STEPS - 1 and not history.steps[-1].is_recorded
        is_steady = not (history.steps_differ or history.is_generation)
        is_steady &= len({seen.trained for seen in history.steps if seen.backwards}) <= 1
        return is_due and is_steady and self._is_one_pass and self._may_record_a_pass

    def _stop_if_done(self) -> None:
        if not self.has_enough:
            return
        seconds = SECONDS_IF_COMPILED if self._compiles else 0
        if self._history.steps_differ or self._history.is_recompiling:
            seconds = SECONDS_IF_CHANGING
        if len(self._history.steps) >= MOST_STEPS or time.monotonic() - self._settled_at >= seconds:
            self._stop(self.last_finding())

    def _record_pass(self, loop: Loop, frame: FrameType) -> None:
        """The script ends after this pass, so a copy of the body can take its place."""
        before = dict(frame.f_globals)
        self._hooks.stop()
        try:
            with self._untraced(), torch.set_grad_enabled(torch.is_grad_enabled() and self._kind != _INFERENCE):
                # Inside a trace function, capture's own profile function would be off.
                step = sys.call_tracing(self._record, loop.body(frame))
        except (Exception, SystemExit):
            # The script runs the pass itself. If the fault is its own, it fails there in its own way.
            frame.f_globals.update(before)
            self._may_record_a_pass = False
            self._hooks.start()
        else:
            self.__exit__()
            self._stop(self._found(step, f"one pass of {self._place}", None))

    def _record(self, fn: Callable[..., Any], kwargs: dict[str, Any]) -> Step:
        hooks = self._hooks
        with distributions_unchecked(), hooks.torch_modules_traceable(), hooks.updates_in_eager(), collector_paused():
            return Step.record(Subject(fn, (), kwargs, card=self._card()))

    def _found(self, step: Step | ExplorerError, what: str, seen: Seen | None) -> FoundStep | ExplorerError:
        return self._history.found(step, what, self._notes(), seen, self._usage())

    def _usage(self) -> Usage:
        steps = self._history.steps
        passes = max(steps[-1].accumulated, 1) if steps else 1
        loading = None if self._history.is_generation else self._loaders.loading(passes) or self._clock.loading(passes)
        usage = replace(Usage.seen(), is_script=True, library=self._library, loading=loading, call=self._call_line)
        replays = usage.replays or self._capture_line is not None
        return replace(usage, replays=replays, autocasts=bool(self._call and self._call.autocast))

    def _notes(self) -> list[str]:
        notes = [RAN_OUT] if self._patience.has_run_out and self._backward is None else []
        if isinstance(self._optimizer, torch.optim.LBFGS) and DryRun.current and DryRun.current.is_used:
            notes.append(_LBFGS.format(most=self._optimizer.param_groups[0]["max_eval"]))
        if self._capture_line:
            notes.append(WARMS_UP.format(line=self._capture_line))
        return notes


def _library_in(stack: Stack) -> str:
    """That whose loop this is. Trainer and Lightning may themselves use accelerate."""
    packages = {place.module.partition(".")[0].removeprefix("pytorch_") for place in stack}
    return next((name for name in ("lightning", "transformers", "accelerate") if name in packages), "")


def _under(stack: Stack) -> str:
    """Leads from a library's loop to the user's line."""
    line = users_line(stack)
    return f" under {line}" if line else ""
